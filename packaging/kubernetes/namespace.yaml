apiVersion: v1
kind: Namespace
metadata:
  name: ibtun
  labels:
    # The stricter Pod Security levels forbid the host's network, and host paths.
    pod-security.kubernetes.io/enforce: privileged
