# Two nodes of an unchanged PyTorch image, with Braid copied in by the init container of docker/init.Dockerfile.
# Set the two images and the name of your RDMA resource. Then:
#   kubectl create configmap braid-example --from-file=examples/pytorch/all_reduce.py
#   kubectl apply -f examples/kubernetes/job.yaml
apiVersion: v1
kind: Service
metadata:
  name: braid-example
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: braid-example
---
apiVersion: batch/v1
kind: Job
metadata:
  name: braid-example
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: braid-example
      restartPolicy: Never
      initContainers:
        - name: braid
          image: YOUR_REGISTRY/braid-init
          volumeMounts:
            - { name: braid, mountPath: /braid }
      containers:
        - name: ranks
          # For RDMA it needs libibverbs and the NIC's provider.
          image: YOUR_PYTORCH_IMAGE
          command:
            - sh
            - -c
            - >-
              exec torchrun --nnodes=2 --nproc-per-node=gpu --node-rank="$JOB_COMPLETION_INDEX"
              --master-addr=braid-example-0.braid-example --master-port=29500 /example/all_reduce.py
          env:
            - { name: NCCL_NET, value: Braid }
            - { name: NCCL_NET_PLUGIN, value: /opt/braid/lib/libnccl-net-braid.so }
            - { name: NCCL_RMA_PLUGIN, value: /opt/braid/lib/libnccl-rma-braid.so }
            - { name: NCCL_DEBUG, value: WARN }
          securityContext:
            capabilities:
              # RDMA locks memory.
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/hca: 1
          volumeMounts:
            - { name: braid, mountPath: /opt/braid, readOnly: true }
            - { name: example, mountPath: /example }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: braid, emptyDir: {} }
        - { name: example, configMap: { name: braid-example } }
        - { name: shared-memory, emptyDir: { medium: Memory } }
