# Has cert-manager's CSI driver issue a certificate for each pod, from the Issuer named ibtun.
# The driver cannot put a node's address into a certificate, so the link must be in Ethernet mode.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../ethernet]
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: certificates, mountPath: /etc/pki/ibtun, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: certificates
          csi:
            driver: csi.cert-manager.io
            readOnly: true
            volumeAttributes:
              csi.cert-manager.io/issuer-name: ibtun
              csi.cert-manager.io/dns-names: ${POD_NAME}.${POD_NAMESPACE}
              csi.cert-manager.io/key-usages: digital signature,server auth,client auth
              csi.cert-manager.io/certificate-file: host.crt
              csi.cert-manager.io/privatekey-file: host.key
