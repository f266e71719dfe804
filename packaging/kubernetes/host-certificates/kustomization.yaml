# Gives each pod the certificate files in its own node's /etc/pki/ibtun.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: certificates, mountPath: /etc/pki/ibtun, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: certificates, hostPath: {path: /etc/pki/ibtun, type: Directory}}
