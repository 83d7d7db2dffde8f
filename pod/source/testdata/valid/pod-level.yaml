apiVersion: v1
kind: Pod
metadata:
  name: pod-level
spec:
  resources: {limits: {cpu: 2, memory: 1Gi}}
  containers:
    - {name: a, image: "app:1", resources: {requests: {memory: 100Mi}}}
    - {name: b, image: "app:1", resources: {limits: {memory: 50Mi, hugepages-2Mi: 4Mi}}}
