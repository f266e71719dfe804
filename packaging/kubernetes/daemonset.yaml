apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ibtun
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ibtun}
  updateStrategy:
    # Only one daemon can have a node's interface, so the old pod must end before the new one starts.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ibtun}
      annotations: {kubectl.kubernetes.io/default-container: daemon}
    spec:
      hostNetwork: true
      # The pod network may run over the link. So the pod must start before a node is ready, and must
      # not depend on the cluster's DNS.
      dnsPolicy: Default
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # A node that has the label ibtun=off gets no pod.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: ibtun, operator: NotIn, values: ["off"]}]
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        seccompProfile: {type: RuntimeDefault}

      containers:
        - name: daemon
          image: ibtun
          args: [daemon, ibt0, config, /etc/ibtun/ibt0.toml, watch]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - NET_ADMIN     # To create and configure the interface.
                - IPC_LOCK      # To register buffers with the RDMA device.
                - SYS_RESOURCE  # To keep storage over the link working when memory is short.
          # There are no limits, because a throttled daemon delays every packet.
          resources:
            requests: {cpu: 100m, memory: 192Mi}
          # Ready means that the link has carrier and its address.
          readinessProbe:
            exec: {command: [ibtun, link, wait, ibt0, timeout, "0"]}
            periodSeconds: 5
            timeoutSeconds: 5
          # This fails if the daemon hangs. It does not need carrier, so a switch outage restarts no pod.
          livenessProbe:
            exec: {command: [ibtun, -brief, link, show, ibt0]}
            initialDelaySeconds: 10
            periodSeconds: 10
            timeoutSeconds: 15
          volumeMounts:
            - {name: config, mountPath: /etc/ibtun, readOnly: true}
            - {name: state, mountPath: /run/ibtun}
            - {name: tun, mountPath: /dev/net/tun}

        - name: metrics
          image: ibtun
          args: [metrics, listen, "[$(NODE_ADDRESS)]:9755"]
          env:
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: 9755}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          volumeMounts:
            - {name: state, mountPath: /run/ibtun, readOnly: true}

      volumes:
        # Without the ConfigMap, a new pod uses the saved settings. A cluster with certificates needs no
        # Secret. So these two sources are optional.
        - name: config
          projected:
            defaultMode: 0400
            sources:
              - configMap: {name: ibtun, optional: true}
              - secret: {name: ibtun-key, optional: true}
        # The link's saved state stays on the node, for the next pod.
        - name: state
          hostPath: {path: /run/ibtun, type: DirectoryOrCreate}
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
