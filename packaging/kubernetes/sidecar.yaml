# A Job behind a firsthop of its own, as a native sidecar (Kubernetes 1.29 or later). It needs a Secret:
#   kubectl create secret generic firsthop --from-literal=upstream=http://proxy.corp.example:3128
apiVersion: batch/v1
kind: Job
metadata:
  name: fetch
spec:
  template:
    spec:
      restartPolicy: Never
      # firsthop asks the pod's DNS which names and addresses are the cluster's, and needs no credentials.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: firsthop
          image: localhost/firsthop:latest
          imagePullPolicy: IfNotPresent
          # It starts before the other containers, stops after them, and does not keep a Job open.
          restartPolicy: Always
          env:
            - name: FIRSTHOP_UPSTREAM
              valueFrom:
                secretKeyRef: {name: firsthop, key: upstream}
          # The other containers wait for this.
          startupProbe:
            exec: {command: [firsthop, health]}
            timeoutSeconds: 10
            periodSeconds: 1
            failureThreshold: 30
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: firsthop, mountPath: /var/lib/firsthop}
      containers:
        - name: fetch
          image: curlimages/curl
          args: [--fail, "https://example.com/"]
          env:
            - {name: HTTPS_PROXY, value: "http://127.0.0.1:3128"}
            - {name: https_proxy, value: "http://127.0.0.1:3128"}
            - {name: HTTP_PROXY, value: "http://127.0.0.1:3128"}
            - {name: http_proxy, value: "http://127.0.0.1:3128"}
          securityContext: *confined
      volumes:
        - name: firsthop
          emptyDir: {}
