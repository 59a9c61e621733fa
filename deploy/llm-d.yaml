# The model servers of llm-d's guide to prefill and decode on Gaudi: four prefill servers on one card each, and one
# decode server on four. Install that guide's gateway and endpoint picker, and apply this in place of its `ms-pd`
# release. kubernetes.yaml explains the pods' other fields.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-gaudi-prefill
spec:
  replicas: 4
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: vllm-gaudi, llm-d.ai/role: prefill}
  template:
    metadata:
      labels:
        app: vllm-gaudi
        llm-d.ai/role: prefill
        llm-d.ai/inference-serving: "true"
        llm-d.ai/guide: pd-disaggregation
    spec:
      runtimeClassName: habana
      hostIPC: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      containers:
        - name: server
          image: vllm-gaudi
          imagePullPolicy: IfNotPresent
          args:
            - Qwen/Qwen3-8B
            - --port=8000
            - --tensor-parallel-size=1
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env:
            - {name: UCX_TLS, value: tcp}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: vllm, containerPort: 8000}
          resources:
            requests:
              cpu: 8
              memory: 192Gi # with room for a mirror of the KV cache; `vllm-gaudi plan` gives its size
            limits:
              habana.ai/gaudi: 1
              hugepages-2Mi: 4400Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              add: [SYS_NICE]
          startupProbe:
            httpGet: {path: /health, port: vllm}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: vllm}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: vllm}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-gaudi-decode
spec:
  replicas: 1
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: vllm-gaudi, llm-d.ai/role: decode}
  template:
    metadata:
      labels:
        app: vllm-gaudi
        llm-d.ai/role: decode
        llm-d.ai/inference-serving: "true"
        llm-d.ai/guide: pd-disaggregation
    spec:
      runtimeClassName: habana
      hostIPC: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      initContainers:
        - name: router # it sends each request to the prefill server that the picker has chosen, and then to this pod's
          image: ghcr.io/llm-d/llm-d-routing-sidecar:v0.5.0
          restartPolicy: Always
          args: [--port=8000, --vllm-port=8200, --connector=nixlv2, --secure-proxy=false]
          ports:
            - {name: http, containerPort: 8000}
          securityContext:
            allowPrivilegeEscalation: false
      containers:
        - name: server
          image: vllm-gaudi
          imagePullPolicy: IfNotPresent
          args:
            - Qwen/Qwen3-8B
            - --port=8200
            - --tensor-parallel-size=4
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}'
          env:
            - {name: UCX_TLS, value: tcp}
          ports:
            - {name: vllm, containerPort: 8200}
          resources:
            requests:
              cpu: 32
              memory: 256Gi
            limits:
              habana.ai/gaudi: 4
              hugepages-2Mi: 17600Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              add: [SYS_NICE]
          startupProbe:
            httpGet: {path: /health, port: vllm}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: vllm}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: vllm}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
# NIXL has no authentication, and whoever reaches a prefill server's ports can read its cache.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-gaudi-prefill
spec:
  podSelector:
    matchLabels: {app: vllm-gaudi, llm-d.ai/role: prefill}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: vllm-gaudi, llm-d.ai/role: decode}
    - from: # the endpoint picker reads metrics
        - podSelector: {}
      ports:
        - port: 8000
