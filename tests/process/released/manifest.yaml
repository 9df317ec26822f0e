apiVersion: v1
kind: Secret
metadata:
  name: tfl-pods-00000000
  labels:
    app.kubernetes.io/managed-by: tflaunch
    tflaunch/job: tfl-pods-00000000
immutable: true
stringData:
  PART: "***"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tfl-pods-00000000
  labels:
    app.kubernetes.io/managed-by: tflaunch
    tflaunch/job: tfl-pods-00000000
spec:
  podSelector:
    matchLabels:
      tflaunch/job: tfl-pods-00000000
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          tflaunch/job: tfl-pods-00000000
---
apiVersion: v1
kind: Service
metadata:
  name: tfl-pods-00000000
  labels:
    app.kubernetes.io/managed-by: tflaunch
    tflaunch/job: tfl-pods-00000000
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    tflaunch/job: tfl-pods-00000000
  ports:
  - name: workers
    port: 2222
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tfl-pods-00000000
  labels:
    app.kubernetes.io/managed-by: tflaunch
    tflaunch/job: tfl-pods-00000000
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimit: 6
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: Ignore
      onExitCodes:
        containerName: worker
        operator: In
        values:
        - 143
    - action: FailJob
      onExitCodes:
        containerName: worker
        operator: In
        values:
        - 1
        - 2
  successPolicy:
    rules:
    - succeededIndexes: "0"
  template:
    metadata:
      labels:
        app.kubernetes.io/managed-by: tflaunch
        tflaunch/job: tfl-pods-00000000
    spec:
      restartPolicy: Never
      subdomain: tfl-pods-00000000
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: worker
        image: train
        command:
        - tflaunch
        - worker
        - "--rank=$(JOB_COMPLETION_INDEX)"
        args:
        - "--cluster=/dev/null"
        - "--name=pods"
        - "--seed=5"
        - "--checkpoint-dir=/checkpoints/pods-00000000/checkpoints"
        - "--checkpoint-every=30s"
        - "--checkpoint-keep=3"
        - "--max-restarts=1"
        - "--hang-timeout=120s"
        - "--input=slice"
        - "--events"
        - "--no-guard"
        - "--secret-env=PART"
        - "--"
        - job.py
        - "--epochs"
        - "3"
        env:
        - name: JOB_COMPLETION_INDEX
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        - name: TF_CONFIG
          value: "{\"cluster\": {\"worker\": [\"tfl-pods-00000000-0.tfl-pods-00000000:2222\"]}}"
        - name: TFLAUNCH_HOME
          value: "/checkpoints/pods-00000000"
        - name: HOME
          value: "/tmp"
        envFrom:
        - secretRef:
            name: tfl-pods-00000000
        volumeMounts:
        - name: checkpoints
          mountPath: "/checkpoints"
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      volumes:
      - name: checkpoints
        persistentVolumeClaim:
          claimName: ckpt
