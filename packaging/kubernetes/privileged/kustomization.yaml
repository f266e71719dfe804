# For a cluster without an RDMA device plugin. A container may not open a device from a host path,
# unless the container is privileged.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/securityContext/allowPrivilegeEscalation
        value: true
      - op: add
        path: /spec/template/spec/containers/0/securityContext/privileged
        value: true
      # With this mount, the container also sees devices that appear after its start.
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: rdma, mountPath: /dev/infiniband}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: rdma, hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}}
