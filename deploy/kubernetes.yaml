# One replica on one card. It needs Intel's Gaudi device plugin and container runtime, huge pages on the node, an image
# built from deploy/Dockerfile, and the Secret that docs/production.md makes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-gaudi-cache
spec:
  accessModes: [ReadWriteOnce] # the recipe cache needs file locks, which NFS may lack
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-gaudi
spec:
  replicas: 1
  strategy:
    type: Recreate # the new pod needs the old one's card and volume
  progressDeadlineSeconds: 3900
  selector:
    matchLabels:
      app: vllm-gaudi
  template:
    metadata:
      labels:
        app: vllm-gaudi
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      runtimeClassName: habana # leave it out where Intel's runtime is the node's default
      hostIPC: true # as in Intel's examples, for the cards' collectives
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001 # so that the volume can be written
        fsGroupChangePolicy: OnRootMismatch
      enableServiceLinks: false # they would set VLLM_GAUDI_* variables, after the service's name
      terminationGracePeriodSeconds: 150 # the pause, --shutdown-timeout, and time to exit
      containers:
        - name: server
          image: vllm-gaudi
          imagePullPolicy: IfNotPresent
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --port=8000
            - --tensor-parallel-size=1 # as many as the cards below
            - --shutdown-timeout=120
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-gaudi, key: api-key}
            - name: HF_TOKEN # for a gated model
              valueFrom:
                secretKeyRef: {name: vllm-gaudi, key: hf-token, optional: true}
          ports:
            - name: http
              containerPort: 8000
          resources: # each for one card
            requests:
              cpu: 8
              memory: 64Gi
            limits:
              habana.ai/gaudi: 1
              hugepages-2Mi: 4400Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              add: [SYS_NICE]
          startupProbe: # an hour, for the download and a first warm-up
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # until the service has stopped sending new requests
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: vllm-gaudi-cache
        - name: shared-memory # ranks talk through it
          emptyDir:
            medium: Memory
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-gaudi
spec:
  selector:
    app: vllm-gaudi
  ports:
    - name: http
      port: 8000
      targetPort: http
