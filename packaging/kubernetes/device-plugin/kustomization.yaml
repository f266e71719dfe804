# Asks an RDMA device plugin for the devices. Replace the name with your cluster's, which
# `kubectl describe node` lists under Allocatable.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources/limits
        value: {rdma/rdma_shared_device_a: 1}
