# Your side of a release called `first` with chart/examples/pytorch.yaml: torchrun on 2 nodes of 8 GPUs.
# Lockstep needs only the parts marked "Lockstep". docs/kubernetes-pytorch.md explains them.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # This gives the first pod the name train-0.train, at which the others find it.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one rank dies, the others end with an error too, so a restart counts once for each pod.
  backoffLimit: 20
  template:
    metadata:
      labels:
        lockstep/client-of: first # Lockstep: the NetworkPolicy lets this pod in.
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          # It has PyTorch, the wheel lockstep-train, and your program.
          image: my-training-image
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-completion-index']"}
            # Lockstep: the scaler reads these.
            - {name: LOCKSTEP_COORDINATOR, value: "lockstep-first:7070"}
            - {name: LOCKSTEP_TLS_CA, value: /credentials/ca.crt}
            - {name: LOCKSTEP_TLS_CERT, value: /credentials/client.crt}
            - {name: LOCKSTEP_TLS_KEY, value: /credentials/client.key}
            - {name: LOCKSTEP_TOKEN_FILE, value: /credentials/worker-token}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: credentials, mountPath: /credentials} # Lockstep.
            - {name: shm, mountPath: /dev/shm}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        # Lockstep: without `items`, the pod would get the operators' token and the server's key too.
        - name: credentials
          secret:
            secretName: first-credentials
            defaultMode: 0444
            items:
              - {key: worker-token, path: worker-token}
              - {key: ca.crt, path: ca.crt}
              - {key: client.crt, path: client.crt}
              - {key: client.key, path: client.key}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: my-checkpoints}}
