#!/usr/bin/env bash
# Starts a Kubernetes cluster of one node in this guest, with its files and logs in the directory $1.
# The other arguments are image archives to load. It returns before the cluster is ready.
set -euo pipefail
[[ -n ${IBTUN_TEST_GUEST:-} ]] || { echo "this would change the machine" >&2 && exit 1; }
images=("${@:2}") node=203.0.113.1
mkdir -p "$1" && cd "$1"

start() {
    setsid "$@" &>"$1.log" </dev/null &
    echo $! >>pids
}

# The node's own address is not on the underlay, so that the underlay can fail alone.
ip link add management up type dummy
ip address add $node/24 dev management
mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
mkdir -p /var/log/{pods,containers} /var/lib/kubelet /etc/cni/net.d /dev/shm
mount -t tmpfs none /var/lib/kubelet
mount --make-rshared /
echo node >/proc/sys/kernel/hostname
touch /etc/resolv.conf

# One token gives every component all rights.
echo 'token,admin,admin,system:masters' >tokens
openssl ecparam -name prime256v1 -genkey -noout -out key.pem
openssl req -x509 -key key.pem -subj /CN=node -addext subjectAltName=IP:$node -out cert.pem
cat >kubeconfig <<YAML
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://$node:6443", certificate-authority: $PWD/cert.pem}}]
users: [{name: admin, user: {token: token}}]
YAML

start etcd --data-dir etcd --heartbeat-interval 1000 --election-timeout 5000
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $node --advertise-address $node \
    --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens --allow-privileged \
    --service-account-issuer https://test --service-account-key-file key.pem \
    --service-account-signing-key-file key.pem --service-cluster-ip-range 10.96.0.0/24 \
    --disable-admission-plugins TaintNodesByCondition --kubelet-preferred-address-types InternalIP \
    --enable-priority-and-fairness=false --watch-cache=false

# This stands in for an RDMA device plugin. While the file `plugin` exists, the daemon's container gets
# the devices, and the permission to open them, as a plugin's answer would have the runtime arrange.
cat >runc <<'SCRIPT'
#!/bin/bash
if [[ -e ${0%/*}/plugin && $* =~ create\ --bundle\ ([^ ]+) ]] &&
    grep -q 'container-name":"daemon"' "${BASH_REMATCH[1]}/config.json"; then
    devices=$(stat -c '{"path": "%n", "type": "c", "major": %Hr, "minor": %Lr, "fileMode": 438}' /dev/infiniband/*)
    spec=$(jq --slurpfile devices <(echo "$devices") '.linux.devices += $devices |
        .linux.resources.devices += ($devices | map({allow: true, type, major, minor, access: "rw"}))' \
        "${BASH_REMATCH[1]}/config.json")
    echo "$spec" >"${BASH_REMATCH[1]}/config.json"
fi
exec /usr/sbin/runc "$@"
SCRIPT
chmod +x runc
cat >containerd.toml <<TOML
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "$PWD/runc"
TOML
# Containers inherit this limit on locked memory, which is the usual one.
ulimit -l 8192
start containerd --config containerd.toml

# Each pod needs an image whose process only waits.
install -D /bin/busybox pause/sleep
tar -cf pause.tar -C pause sleep
umoci init --layout layout
umoci new --image layout:1
umoci raw add-layer --image layout:1 pause.tar
umoci config --image layout:1 --config.entrypoint /sleep --config.cmd 86400
until ctr version &>/dev/null; do sleep 1; done
tar -c -C layout oci-layout index.json blobs | ctr --namespace k8s.io images import --base-name localhost/pause -
for image in "${images[@]}"; do
    ctr --namespace k8s.io images import "$image"
done

until curl -sf --cacert cert.pem --oauth2-bearer token https://$node:6443/readyz; do sleep 1; done
start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --controllers daemonset-controller,serviceaccount-controller
start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $node
readOnlyPort: 10255
tlsCertFile: $PWD/cert.pem
tlsPrivateKeyFile: $PWD/key.pem
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
# How often the files of a ConfigMap are updated. The default is a minute.
syncFrequency: 10s
YAML
start kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip $node
