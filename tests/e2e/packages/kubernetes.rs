//! The image and the manifest in a real cluster, by the commands in the guide.
//!
//! The cluster's one node is host A. Host B is an ordinary link, which stands for a second node.

use std::time::Duration;

use serde_json::Value;

use super::{CHECKOUT, two_hosts};
use crate::lab::{Lab, Node, eventually_within, quote};
use crate::mission::teardown::Stream;

const NODE: &str = "203.0.113.1";
/// On an emulated CPU, the cluster takes tens of seconds for each step.
const DEADLINE: Duration = Duration::from_mins(4);

fn guide(words: &str) -> &'static str {
    crate::manual::block(include_str!("../../../docs/kubernetes.md"), words)
}

struct Cluster<'a> {
    lab: &'a Lab,
}

impl<'a> Cluster<'a> {
    fn start(lab: &'a Lab) -> Self {
        let cluster = Self { lab };
        cluster.run("tests/e2e/packages/cluster.sh /run/cluster \"$PWD\"/target/image/*.tar");
        cluster.insist("kubectl get node node && kubectl get serviceaccount default");
        cluster
    }

    /// Runs commands in the checkout. The guest keeps its changes to the manifest to itself.
    fn attempt(&self, commands: &str) -> (i32, String) {
        let environment = "KUBECONFIG=/run/cluster/kubeconfig IBTUN_RUNTIME_DIR=";
        self.lab.sh.attempt(&format!("cd {}; export {environment}\n{commands}", quote(CHECKOUT)))
    }

    #[track_caller]
    fn run(&self, commands: &str) -> String {
        let (status, said) = self.attempt(commands);
        assert_eq!(status, 0, "`{commands}` said: {said}");
        said
    }

    #[track_caller]
    fn insist(&self, commands: &str) -> String {
        eventually_within(DEADLINE, || match self.attempt(commands) {
            (0, said) => Ok(said),
            (_, said) => Err(format!("`{commands}` said: {said}")),
        })
    }

    /// Edits a file of the manifest with `sed`, and applies the manifest.
    fn change(&self, file: &str, script: &str) {
        self.run(&format!("sed -i {} packaging/kubernetes/{file}", quote(script)));
        self.run("kubectl apply -k packaging/kubernetes");
    }

    /// Waits until there is one pod, and the status of its daemon's container satisfies `holds`.
    #[track_caller]
    fn awaits_daemon(&self, holds: impl Fn(&Value) -> bool) -> Value {
        eventually_within(DEADLINE, || {
            let pods: Value =
                serde_json::from_str(&self.run("kubectl -n ibtun get pods -o json")).unwrap();
            let daemon = &pods["items"][0]["status"]["containerStatuses"][0];
            let is_it = pods["items"][1].is_null() && daemon["name"] == "daemon" && holds(daemon);
            if is_it { Ok(daemon.clone()) } else { Err(format!("the daemon is {daemon}")) }
        })
    }

    /// Runs `replace`, and waits until a new container of the daemon is ready.
    #[track_caller]
    fn replaces_daemon(&self, replace: impl FnOnce()) -> Value {
        let old = self.awaits_daemon(|_| true);
        replace();
        self.awaits_daemon(|new| new["ready"] == true && new["containerID"] != old["containerID"])
    }

    fn replace_pod(&self) {
        self.replaces_daemon(|| drop(self.run("kubectl -n ibtun delete pods --all")));
    }

    /// Waits until the pod's second container serves this sample.
    #[track_caller]
    fn awaits_metric(&self, name: &str, value: u8) {
        let sample = quote(&format!("ibtun_{name}{{dev=\"ibt0\"}} {value}"));
        self.insist(&format!("curl -s http://{NODE}:9755/metrics | grep -Fx {sample}"));
    }

    /// Reads a file in the device's directory under `/sys`.
    fn device(&self, file: &str) -> String {
        self.run(&format!("cat /sys/class/net/ibt0/{file}")).trim().into()
    }

    /// The daemon's process id, outside its container.
    fn daemon_pid(&self) -> String {
        let daemon = self.awaits_daemon(|_| true);
        let id = daemon["containerID"].as_str().unwrap().rsplit('/').next().unwrap();
        self.run(&format!("cat /run/containerd/*task/k8s.io/{id}/init.pid"))
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs =
                "tail /var/log/containers/*; kubectl get -A pods; kubectl events -A | tail -n 20";
            eprintln!("{}", self.attempt(logs).1);
        }
        self.attempt(
            "set +e; kill -KILL $(</run/cluster/pids); echo 1 >/sys/fs/cgroup/kubepods/cgroup.kill",
        );
    }
}

#[test]
#[ignore = "needs a guest"]
fn the_guide_leads_to_a_pod_that_keeps_a_connection_through_everything() {
    let lab = Lab::disposable();
    let [a, b] = two_hosts(&lab);
    let cluster = Cluster::start(&lab);
    starts_with_few_privileges(&cluster, &a, &b);
    is_found_by_prometheus(&cluster);

    let (stream, index) = (Stream::slow(&a, &b), cluster.device("ifindex"));
    let stages: [(_, fn(&Cluster<'_>)); 6] = [
        ("a new pod", |cluster| cluster.replace_pod()),
        ("a changed ConfigMap", follows_the_config_map),
        ("a changed Secret", follows_the_secret),
        ("a mistake", outlasts_a_mistake),
        ("a daemon that hangs", restarts_a_daemon_that_hangs),
        ("the other components", runs_privileged_with_a_certificate),
    ];
    for (name, stage) in stages {
        stage(&cluster);
        stream.flows();
        println!("the stream flows after {name}");
    }
    stream.end();
    assert_eq!(cluster.device("ifindex"), index);
    assert!(b.ibtun("peer show").contains("certificate a "));

    carries_the_pod_network(&cluster, &b);
    restarts_nothing_in_an_outage(&cluster);

    cluster.run("kubectl label node node ibtun=off");
    cluster.insist("kubectl -n ibtun get pods -o json | jq -e '.items == []'");
    assert_eq!(cluster.device("ifindex"), index);
}

fn starts_with_few_privileges(cluster: &Cluster<'_>, a: &Node<'_>, b: &Node<'_>) {
    cluster.run(
        r#"kubectl patch node node --subresource status --type merge \
               --patch '{"status": {"capacity": {"rdma/rdma_shared_device_a": "1"}}}'"#,
    );
    cluster.run(guide("create secret"));
    cluster.run("kubectl apply -k packaging/kubernetes");
    cluster
        .insist("grep 'a container must be given the RDMA devices' /var/log/containers/*daemon*");
    cluster.run("touch /run/cluster/plugin");
    cluster.replace_pod();

    let status = cluster.run(&format!(
        "grep -e CapEff -e NoNewPrivs -e Seccomp: /proc/{}/status",
        cluster.daemon_pid()
    ));
    assert_eq!(status, "CapEff:\t0000000001005000\nNoNewPrivs:\t1\nSeccomp:\t2\n");
    cluster.run(
        "ibtun cert init /run/ca; cp ibt0.key /run/ca; cd /run/ca
         ibtun cert issue a address 10.9.0.1 ca .",
    );
    b.start("local 192.0.2.2 discover on key-file /run/ca/ibt0.key tls-ca /run/ca/ca.crt up");
    a.reaches(b);
    a.iperf(b, "-c 10.9.0.2 -t 1");
    let shown = cluster.run(guide("exec daemonset/ibtun"));
    assert!(shown.contains("fabric verbs") && shown.contains(" encrypted"), "{shown}");
}

fn is_found_by_prometheus(cluster: &Cluster<'_>) {
    // This Prometheus is not in a pod, so it must be told how to reach the API server.
    let job = guide("job_name")
        .replace("role: pod", "role: pod, kubeconfig_file: /run/cluster/kubeconfig");
    let config = cluster.lab.write("job.yml", &format!("global: {{scrape_interval: 5s}}\n{job}"));
    let pid = cluster.run(&format!(
        "prometheus --config.file {config} --storage.tsdb.path {} --web.listen-address 127.0.0.1:9090 \
             &>/dev/null & echo $! | tee -a /run/cluster/pids",
        cluster.lab.file("data")
    ));
    let found = cluster.insist(
        "curl -s 127.0.0.1:9090/api/v1/query?query=ibtun_carrier | jq -er '.data.result[].metric.instance'",
    );
    assert_eq!(found, format!("{NODE}:9755\n"));
    cluster.run(&format!("kill {pid}"));
}

fn follows_the_config_map(cluster: &Cluster<'_>) {
    let (daemon, losses) = (cluster.awaits_daemon(|_| true), cluster.device("carrier_down_count"));
    cluster.change("ibt0.toml", "$a mtu = 9000");
    cluster.insist("grep -x 9000 /sys/class/net/ibt0/mtu");
    // This setting needs a restart.
    cluster.change("ibt0.toml", "$a txring = 64");
    cluster.insist("ibtun -d link show ibt0 | grep 'txring 64'");
    assert_eq!(cluster.awaits_daemon(|_| true)["containerID"], daemon["containerID"]);
    assert_eq!(cluster.device("carrier_down_count"), losses);
}

fn follows_the_secret(cluster: &Cluster<'_>) {
    for (edit, is_refused) in [("echo short >>ibt0.key", 1), ("sed -i '$d' ibt0.key", 0)] {
        cluster.run(&format!("{edit}; {}", guide("kubectl replace")));
        cluster.awaits_metric("file_refused", is_refused);
    }
}

fn outlasts_a_mistake(cluster: &Cluster<'_>) {
    cluster.change("ibt0.toml", "s/^mtu = 9000/mut = 8000/");
    cluster.awaits_metric("file_refused", 1);
    cluster.replace_pod();
    cluster.awaits_metric("file_refused", 1);
    assert!(cluster.run("kubectl -n ibtun logs daemonset/ibtun").contains("did you mean `mtu`?"));
    assert_eq!(cluster.device("mtu"), "9000");
    cluster.change("ibt0.toml", "s/^mut/mtu/");
    cluster.awaits_metric("file_refused", 0);
    assert_eq!(cluster.device("mtu"), "8000");
}

fn restarts_a_daemon_that_hangs(cluster: &Cluster<'_>) {
    let stop = format!("kill -STOP {}", cluster.daemon_pid());
    assert_eq!(cluster.replaces_daemon(|| drop(cluster.run(&stop)))["restartCount"], 1);
}

fn runs_privileged_with_a_certificate(cluster: &Cluster<'_>) {
    // The cluster has no CSI driver, so this component can only be validated.
    cluster.run(
        "cp -r packaging/kubernetes /run/manifest; sed -i 's/# - cert-manager/- cert-manager/' /run/manifest/kustomization.yaml
         kubectl apply -k /run/manifest --dry-run=server --validate=strict -o yaml >/run/accepted
         grep csi.cert-manager.io/issuer-name /run/accepted; grep NET_RAW /run/accepted",
    );
    cluster.run(&format!(
        "rm /run/cluster/plugin; mkdir -p /etc/pki/ibtun; echo {} >>packaging/kubernetes/ibt0.toml; cd /run/ca
         cp ca.crt /etc/pki/ibtun; cp a.crt /etc/pki/ibtun/host.crt; cp a.key /etc/pki/ibtun/host.key",
        quote(guide("tls-cert = "))
    ));
    let components = r"/^  - device-plugin/d; s/# - \(privileged\|host-certificates\)/- \1/";
    cluster.replaces_daemon(|| cluster.change("kustomization.yaml", components));
    cluster.insist("ibtun -j link show ibt0 | jq -e '.[0].certificate'");
}

/// The kubelet gives a pod its network. On host B, the same CNI plugin is run by hand.
fn carries_the_pod_network(cluster: &Cluster<'_>, b: &Node<'_>) {
    let (lab, network) = (cluster.lab, guide("cniVersion"));
    cluster.run(&format!(
        "echo {} >>packaging/kubernetes/ibt0.toml; kubectl apply -k packaging/kubernetes
         echo {} >/etc/cni/net.d/10-ibtun.conflist
         kubectl run client --image localhost/pause:1 --overrides '{{\"spec\": {{\"automountServiceAccountToken\": false}}}}'",
        quote(guide("[route]")),
        quote(network)
    ));
    let server = Node::new(lab, 3, lab.namespace("pod"));
    let other = lab.write("network", &network.replace("10.244.1.", "10.244.2."));
    b.run(&format!(
        "ip route add 10.244.1.0/24 via 10.9.0.1
         jq '.plugins[0] + {{cniVersion, name: \"other\"}}' {other} | CNI_COMMAND=ADD CNI_CONTAINERID=pod \
             CNI_IFNAME=eth0 CNI_NETNS=/run/netns/{} CNI_PATH=/usr/lib/cni /usr/lib/cni/bridge",
        server.ns
    ));
    cluster.run("kubectl wait --for condition=Ready --timeout 4m pod/client");
    cluster.insist("ip route show 10.244.2.0/24 | grep 'via 10.9.0.2 dev ibt0'");
    let client = Node::new(lab, 4, cluster.run("cd /run/netns; echo -n cni-*"));
    let report = client.iperf(&server, "-c 10.244.2.2 -t 1");
    assert_eq!(report["start"]["connected"][0]["local_host"], "10.244.1.2");
    println!("two pods have run iperf3");
}

fn restarts_nothing_in_an_outage(cluster: &Cluster<'_>) {
    let daemon = cluster.awaits_daemon(|daemon| daemon["ready"] == true);
    cluster.run(&format!("ip link set {} carrier off", cluster.lab.wire));
    cluster.awaits_daemon(|daemon| daemon["ready"] == false);
    // Three failed liveness probes would restart the container.
    let passed = format!(
        r"curl -s http://{NODE}:10255/metrics/probes | awk '/^prober_probe_total.*Liveness.*successful/ {{ n += $2 }} END {{ print n + 0 }}'"
    );
    let before: u32 = cluster.run(&passed).trim().parse().unwrap();
    cluster.insist(&format!("(($({passed}) >= {before} + 4))"));
    cluster.run(&format!("ip link set {} carrier on", cluster.lab.wire));
    cluster.lab.mend_rdma_device(&cluster.lab.wire);
    let after = cluster.awaits_daemon(|daemon| daemon["ready"] == true);
    assert_eq!(after["containerID"], daemon["containerID"]);
}
