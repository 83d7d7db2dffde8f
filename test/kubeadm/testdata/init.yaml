apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens:
  - token: ${TOKEN}
localAPIEndpoint:
  advertiseAddress: ${IP}
nodeRegistration:
  criSocket: ${RUNTIME}
  imagePullPolicy: Never
  ignorePreflightErrors: [SystemVerification, NumCPU, Mem, Swap]
skipPhases: [addon]
timeouts:
  controlPlaneComponentHealthCheck: 8m
  kubernetesAPICall: 3m
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: ${VERSION}
imageRepository: ${REPOSITORY}
# On a loaded machine they would lose their leases, and exit.
controllerManager:
  extraArgs: [{name: leader-elect, value: "false"}]
scheduler:
  extraArgs: [{name: leader-elect, value: "false"}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
# The machine is somebody's workstation: take it as it is, however full its disk.
failCgroupV1: false
failSwapOn: false
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
