# Runs one ibtun link on every node. docs/kubernetes.md says what to edit before `kubectl apply -k`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ibtun

resources:
  - namespace.yaml
  - daemonset.yaml

images:
  - name: ibtun
    newName: localhost/ibtun
    newTag: "0.2.0"

components:
  # How the pod gets the RDMA devices. Keep one of these two, or neither with `fabric = "tcp"`.
  - device-plugin
  # - privileged

  # For `subnet` in Ethernet mode.
  # - ethernet

  # For a certificate on each node, choose one of these two.
  # - host-certificates
  # - cert-manager

configMapGenerator:
  - name: ibtun
    files: [ibt0.toml]
    # The daemons apply a changed file themselves. A new name would replace every pod.
    options: {disableNameSuffixHash: true}
