# One replica on one card. It needs Intel's Gaudi device plugin, and an image built from deploy/Dockerfile.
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
          ports:
            - name: http
              containerPort: 8000
          resources:
            limits:
              habana.ai/gaudi: 1
          securityContext:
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
