apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery:
  bootstrapToken:
    apiServerEndpoint: ${IP}:6443
    token: ${TOKEN}
    caCertHashes: ["${CA_HASH}"]
nodeRegistration:
  criSocket: ${RUNTIME}
  ignorePreflightErrors: [SystemVerification, Swap]
timeouts:
  kubernetesAPICall: 3m
