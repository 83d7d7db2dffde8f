package distributions

const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"

const access = `
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: true}
  x509: {clientCAFile: $CA}
authorization: {mode: Webhook}
`

// EKS has its settings in JSON, and its credentials from a plugin.
var EKS = Distribution{
	Flags: `--config=$DIR/config.json --config-dir=$DIR/config.json.d --kubeconfig=$EXEC_KUBECONFIG
		--cloud-provider=external --runtime-cgroups=$CGROUP/runtime
		--image-credential-provider-config=$DIR/providers.json --image-credential-provider-bin-dir=$DIR/bin
		--node-labels=eks.amazonaws.com/nodegroup=workers,eks.amazonaws.com/capacityType=ON_DEMAND`,
	Files: map[string]string{
		"config.json": `{
	"kind": "KubeletConfiguration",
	"apiVersion": "kubelet.config.k8s.io/v1beta1",
	"address": "0.0.0.0",
	"authentication": {
		"anonymous": {"enabled": false},
		"webhook": {"enabled": true, "cacheTTL": "2m0s"},
		"x509": {"clientCAFile": "$CA"}
	},
	"authorization": {"mode": "Webhook", "webhook": {"cacheAuthorizedTTL": "5m0s", "cacheUnauthorizedTTL": "30s"}},
	"cgroupDriver": "systemd",
	"clusterDNS": ["10.100.0.10"],
	"clusterDomain": "cluster.local",
	"containerRuntimeEndpoint": "$RUNTIME",
	"evictionHard": {"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"},
	"featureGates": {"RotateKubeletServerCertificate": true},
	"hairpinMode": "hairpin-veth",
	"kubeReserved": {"cpu": "70m", "ephemeral-storage": "1Gi", "memory": "574Mi"},
	"kubeReservedCgroup": "$CGROUP/runtime",
	"systemReservedCgroup": "$CGROUP/system",
	"logging": {"verbosity": 2},
	"maxPods": 29,
	"podLogsDir": "$DIR/logs",
	"protectKernelDefaults": true,
	"providerID": "aws:///eu-west-1a/i-0123456789abcdef0",
	"readOnlyPort": 0,
	"serializeImagePulls": false,
	"serverTLSBootstrap": true,
	"tlsCipherSuites": ["TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "TLS_RSA_WITH_AES_256_GCM_SHA384"]
}`,
		"config.json.d/40-nodeadm.conf": `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "logging": {"verbosity": 3}}`,
		"providers.json": `{"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [{
	"name": "ecr-credential-provider",
	"matchImages": ["*.dkr.ecr.*.amazonaws.com", "*.dkr.ecr-fips.*.amazonaws.com"],
	"defaultCacheDuration": "12h0m0s",
	"apiVersion": "credentialprovider.kubelet.k8s.io/v1"
}]}`,
		"bin/ecr-credential-provider": "#!/bin/sh\nexit 1\n",
	},
}

// Kind has the file that kubeadm writes, with every duration as 0s.
var Kind = Distribution{
	Flags: `--config=$DIR/config.yaml --bootstrap-kubeconfig=$DIR/deleted-by-kubeadm.conf --container-runtime-endpoint=$RUNTIME
		--node-labels= --provider-id=kind://docker/kind/kind-worker --runtime-cgroups=$CGROUP/runtime`,
	Files: map[string]string{"config.yaml": header + `
authentication:
  anonymous: {enabled: false}
  webhook: {cacheTTL: 0s, enabled: true}
  x509: {clientCAFile: $CA}
authorization:
  mode: Webhook
  webhook: {cacheAuthorizedTTL: 0s, cacheUnauthorizedTTL: 0s}
cgroupDriver: systemd
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
containerRuntimeEndpoint: ""
cpuManagerReconcilePeriod: 0s
crashLoopBackOff: {}
evictionHard: {imagefs.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%}
evictionPressureTransitionPeriod: 0s
failSwapOn: false
fileCheckFrequency: 0s
healthzBindAddress: 127.0.0.1
healthzPort: 10248
httpCheckFrequency: 0s
imageGCHighThresholdPercent: 100
imageMaximumGCAge: 0s
imageMinimumGCAge: 0s
logging:
  flushFrequency: 0
  options: {json: {infoBufferSize: "0"}, text: {infoBufferSize: "0"}}
  verbosity: 0
memorySwap: {}
nodeStatusReportFrequency: 0s
nodeStatusUpdateFrequency: 0s
podLogsDir: $DIR/logs
rotateCertificates: true
runtimeRequestTimeout: 0s
shutdownGracePeriod: 0s
shutdownGracePeriodCriticalPods: 0s
staticPodPath: $MANIFESTS
streamingConnectionIdleTimeout: 0s
syncFrequency: 0s
volumeStatsAggPeriod: 0s
`},
}

const k3sFlags = `--config-dir=$DIR/kubelet.conf.d --containerd=$SOCKET --cloud-provider=external --read-only-port=0 --node-labels=`

const k3sDefaults = header + access + `
address: 0.0.0.0
cgroupDriver: systemd
clusterDNS: [10.43.0.10]
clusterDomain: cluster.local
containerRuntimeEndpoint: $RUNTIME
cpuManagerReconcilePeriod: 10s
evictionHard: {imagefs.available: 5%, nodefs.available: 5%}
evictionMinimumReclaim: {imagefs.available: 10%, nodefs.available: 10%}
evictionPressureTransitionPeriod: 5m0s
failSwapOn: false
healthzBindAddress: 127.0.0.1
imageMaximumGCAge: 0s
logging: {flushFrequency: 5s, format: text, verbosity: 0}
memorySwap: {}
nodeStatusReportFrequency: 5m0s
nodeStatusUpdateFrequency: 10s
podLogsDir: $DIR/logs
resolvConf: /etc/resolv.conf
serializeImagePulls: false
staticPodPath: $MANIFESTS
tlsCertFile: $PKI/kubelet.crt
tlsPrivateKeyFile: $PKI/kubelet.key
`

// K3s has drop-ins and no main file.
var K3s = Distribution{
	Flags: k3sFlags,
	Files: map[string]string{"kubelet.conf.d/00-k3s-defaults.conf": k3sDefaults},
}

// RKE2 is K3s behind a wrapper that takes klog's old flags.
var RKE2 = Distribution{
	Flags:       k3sFlags + ` --volume-plugin-dir=$DIR/volumeplugins --file-check-frequency=5s --sync-frequency=30s`,
	VendorFlags: `--alsologtostderr=false --logtostderr=false --log-file=kubelet.log --log-file-max-size=50 --stderrthreshold=FATAL`,
	Files: map[string]string{
		"kubelet.conf.d/00-rke2-defaults.conf": k3sDefaults,
		"kubelet.conf.d/10-cis.conf":           header + "protectKernelDefaults: true\nevictionHard: {memory.available: 200Mi}\n",
	},
}

// Talos places every process in a cgroup, and logs JSON.
var Talos = Distribution{
	Flags: `--config=$DIR/kubelet.yaml --bootstrap-kubeconfig=$KUBECONFIG`,
	Files: map[string]string{"kubelet.yaml": header + access + `
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
containerRuntimeEndpoint: $RUNTIME
failSwapOn: false
kubeletCgroups: $CGROUP/podruntime/kubelet
logging: {format: json}
oomScoreAdj: -450
podLogsDir: $DIR/logs
port: 10250
protectKernelDefaults: true
resolvConf: /etc/resolv.conf
rotateCertificates: true
seccompDefault: true
serializeImagePulls: false
shutdownGracePeriod: 30s
shutdownGracePeriodCriticalPods: 10s
staticPodPath: $MANIFESTS
streamingConnectionIdleTimeout: 5m0s
systemCgroups: "$SYSTEM_CGROUP"
systemReserved: {cpu: 50m, ephemeral-storage: 256Mi, memory: 384Mi, pid: "100"}
tlsMinVersion: VersionTLS13
`},
}

// AKS has nothing but flags.
var AKS = Distribution{
	Flags: `--enable-server --v=2 --container-runtime-endpoint=$RUNTIME --runtime-request-timeout=15m
		--runtime-cgroups=$CGROUP/runtime --cgroup-driver=systemd --volume-plugin-dir=$DIR/volumeplugins
		--node-labels=agentpool=nodepool1,kubernetes.azure.com/mode=system --register-with-taints=overruled:NoSchedule
		--register-with-taints=CriticalAddonsOnly=true:NoSchedule
		--address=0.0.0.0 --anonymous-auth=false --authentication-token-webhook=true --authorization-mode=Webhook
		--cgroups-per-qos=true --client-ca-file=$CA --cloud-provider=external --cluster-dns=10.0.0.10 --cluster-domain=cluster.local
		--container-log-max-size=50M --enforce-node-allocatable=pods --event-qps=0
		--eviction-hard=memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,pid.available<2000
		--feature-gates= --image-gc-high-threshold=85 --image-gc-low-threshold=80
		--kube-reserved=cpu=100m,memory=650Mi,pid=1000 --max_pods=30 --node-status-update-frequency=10s
		--pod-manifest-path=$MANIFESTS --pod-max-pids=-1 --protect-kernel-defaults=true --read-only-port=0
		--resolv-conf=/etc/resolv.conf --rotate-certificates=true --serialize-image-pulls=false --streaming-connection-idle-timeout=4h
		--tls-cert-file=$PKI/kubelet.crt --tls-private-key-file=$PKI/kubelet.key
		--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_RSA_WITH_AES_128_GCM_SHA256`,
	VendorFlags: `--cloud-config=azure.json`,
}

// GKE sets its version by a flag, and mounts NFS by a program of its own.
var GKE = Distribution{
	Flags: `--config=$DIR/kubelet-config.yaml --version=v1.34.3-gke.1 --v=2 --cloud-provider=external
		--experimental-mounter-path=$DIR/containerized_mounter/mounter --volume-plugin-dir=$DIR/flexvolume
		--max-pods=110 --node-labels=cloud.google.com/gke-nodepool=default-pool,cloud.google.com/machine-family=e2
		--node-status-max-images=25 --container-runtime-endpoint=$RUNTIME --runtime-cgroups=$CGROUP/runtime
		--registry-qps=10 --registry-burst=20`,
	VendorFlags: `--pod-sysctls=net.ipv4.tcp_fin_timeout=47,net.ipv4.tcp_keepalive_time=300`,
	Files: map[string]string{
		"kubelet-config.yaml": header + access + `
clusterDNS: [10.8.0.10]
clusterDomain: cluster.local
enableDebuggingHandlers: true
evictionHard: {memory.available: 100Mi, nodefs.available: 10%, nodefs.inodesFree: 5%, pid.available: 10%}
featureGates: {ExecProbeTimeout: false, RotateKubeletServerCertificate: true}
kernelMemcgNotification: true
kubeReserved: {cpu: 60m, ephemeral-storage: 1Gi, memory: 1019Mi}
maxParallelImagePulls: 3
podLogsDir: $DIR/logs
readOnlyPort: 10255
resolvConf: $DIR/resolv.conf
serializeImagePulls: false
serverTLSBootstrap: true
staticPodPath: $MANIFESTS
`,
		"resolv.conf": "nameserver 127.0.0.1\nsearch project.internal zone.internal\n",
		// It stands in for a server, too: the volume's one file has the arguments.
		"containerized_mounter/mounter": `#!/bin/sh
for target; do :; done
mount -t tmpfs tmpfs "$target" && echo "$1 $2 $3 $4" >"$target/arguments"
`,
		"containerized_mounter/rootfs/etc/resolv.conf": "",
	},
}

// OpenShift has gates and labels of its own, and an API server that lets a node set those labels.
var OpenShift = Distribution{
	Flags: `--config=$DIR/kubelet.conf --bootstrap-kubeconfig=$KUBECONFIG --container-runtime-endpoint=$SOCKET
		--runtime-cgroups=$CGROUP/runtime --node-labels=node.openshift.io/os_id=rhcos --minimum-container-ttl-duration=6m0s
		--cloud-provider= --volume-plugin-dir=$DIR/volume/exec --register-with-taints= --v=2
		--system-reserved=cpu=500m,memory=1Gi,ephemeral-storage=1Gi`,
	VendorFlags: `--node-labels=node-role.kubernetes.io/worker --feature-gates=AdminNetworkPolicy=true,NewOLM=false
		--kubeconfig=$UNRESTRICTED_KUBECONFIG`,
	Files: map[string]string{"kubelet.conf": header + access + `
cgroupDriver: systemd
clusterDNS: [172.30.0.10]
clusterDomain: cluster.local
containerLogMaxSize: 50Mi
enableSystemLogQuery: true
featureGates: {ImageVolume: true, NodeLogQuery: true, RotateKubeletServerCertificate: true, UserNamespacesSupport: true}
kubeAPIBurst: 100
kubeAPIQPS: 50
maxPods: 250
nodeStatusReportFrequency: 5m
nodeStatusUpdateFrequency: 10s
podLogsDir: $DIR/logs
podPidsLimit: 4096
protectKernelDefaults: true
serializeImagePulls: false
serverTLSBootstrap: true
staticPodPath: $MANIFESTS
systemCgroups: "$SYSTEM_CGROUP"
tlsCipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256]
tlsMinVersion: VersionTLS12
`},
}

// Kubespray reserves cgroups for the kubelet and the system, and enforces them.
var Kubespray = Distribution{
	Flags: `--config=$DIR/kubelet-config.yaml --v=2 --bootstrap-kubeconfig=$DIR/deleted-by-kubeadm.conf
		--container-runtime-endpoint=$RUNTIME --runtime-cgroups=$CGROUP/runtime`,
	Files: map[string]string{"kubelet-config.yaml": header + access + `
address: $IP
cgroupDriver: systemd
clusterDNS: [10.233.0.3]
clusterDomain: cluster.local
containerLogMaxFiles: 5
containerLogMaxSize: 10Mi
enforceNodeAllocatable: [pods, kube-reserved]
eventRecordQPS: 50
healthzBindAddress: 127.0.0.1
healthzPort: 10248
kubeReserved: {cpu: 100m, ephemeral-storage: 500Mi, memory: 256Mi, pid: "1000"}
kubeReservedCgroup: $CGROUP/runtime
kubeletCgroups: $CGROUP/kubelet
maxParallelImagePulls: 1
maxPods: 110
nodeStatusUpdateFrequency: 10s
podLogsDir: $DIR/logs
podPidsLimit: -1
protectKernelDefaults: true
readOnlyPort: 0
resolvConf: /etc/resolv.conf
rotateCertificates: true
shutdownGracePeriod: 60s
shutdownGracePeriodCriticalPods: 20s
staticPodPath: $MANIFESTS
systemReserved: {cpu: 500m, ephemeral-storage: 500Mi, memory: 512Mi, pid: "1000"}
`},
}
