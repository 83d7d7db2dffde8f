package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestAllErrorsAtOnce(t *testing.T) {
	_, _, err := load(t, files{
		"main":     header + "port: https\nsyncFrequency: 10\nimageGCHighThresholdPercent: 70\nkubeReserved: {cpu: 1, memory: lots}",
		"d/1.conf": "maxPods: 3",
		"d/2.conf": header + "imageGCLowThresholdPercent: 70\nkubeReserved: {pid: '-1'}\nregisterWithTaints: [{key: a, effect: Never}]",
	}, "--oom-score-adj=1001", "--node-ip=nowhere")
	equal(t, "errors", strings.Split(fmt.Sprint(err), "\n"), []string{
		`main: kubeReserved.cpu: must be a string (put numbers in quotes)`,
		`main: port: must be an integer that fits in 32 bits`,
		`main: syncFrequency: must be a duration with a unit, such as "90s"`,
		`d/1.conf: must have "apiVersion: kubelet.config.k8s.io/v1beta1" and "kind: KubeletConfiguration"`,
		`--node-ip: "nowhere" is not an IP address`,
		`d/2.conf: registerWithTaints[0].effect: "Never" is not one of ["NoSchedule" "PreferNoSchedule" "NoExecute"]`,
		`main: kubeReserved.memory: "lots" is not a quantity, such as "100Mi"`,
		`d/2.conf: kubeReserved.pid: must be from 0 to 1Ei, not "-1"`,
		`--oom-score-adj: oomScoreAdj: must be from -1000 to 1000, not 1001`,
		`d/2.conf: imageGCLowThresholdPercent: 70 must be below imageGCHighThresholdPercent (main), which is 70`,
	})
}

func TestErrorBlamesWhatReplacedTheList(t *testing.T) {
	tree := files{"main": header + "registerWithTaints: [{key: a, effect: NoSchedule}]", "d/a.conf": header + "registerWithTaints: [{key: a}]"}
	for want, args := range map[string][]string{"d/a.conf": nil, "--register-with-taints": {"--register-with-taints=a:"}} {
		if _, _, err := load(t, tree, args...); !strings.HasPrefix(fmt.Sprint(err), want+": registerWithTaints[0].effect") {
			t.Errorf("got %v, want it blamed on %s", err, want)
		}
	}
}

func TestBadFields(t *testing.T) {
	for content, want := range map[string]string{
		"port: 70000":      "port: must be from 1 to 65535",
		"readOnlyPort: -1": "readOnlyPort: must be from 0 to 65535",
		"enableSystemLogQuery: true\nenableSystemLogHandler: false": "enableSystemLogQuery: needs enableSystemLogHandler",
		"maxPods: -1":                                         "maxPods: must be at least 0",
		"maxPods: '5'":                                        "maxPods: must be an integer that fits in 32 bits, without quotes",
		"maxPods: 1.5":                                        "maxPods: must be an integer",
		"maxPods: 3000000000":                                 "maxPods: must be an integer that fits in 32 bits",
		"address: localhost":                                  "address: ",
		"clusterDNS: 10.0.0.1":                                "clusterDNS: must be a list",
		"clusterDNS: [10.0.0.1, dns]":                         "clusterDNS[1]: ",
		"authentication: true":                                "authentication: must be a mapping",
		"authorization: {mode: webhook}":                      "authorization.mode: ",
		"memoryThrottlingFactor: 0":                           "memoryThrottlingFactor: must be above 0 and at most 1",
		"featureGates: {MemoryQoS: 'true'}":                   "featureGates.MemoryQoS: must be true or false",
		"runtimeRequestTimeout: -1s":                          "runtimeRequestTimeout: must not be negative",
		"cgroupDriver: none":                                  "cgroupDriver: ",
		"cpuCFSQuotaPeriod: 2s":                               "cpuCFSQuotaPeriod: ",
		"containerLogMaxFiles: 1":                             "containerLogMaxFiles: ",
		"containerLogMaxSize: 10MB":                           "containerLogMaxSize: ",
		"containerLogMaxSize: '1e999999999'":                  "containerLogMaxSize: ",
		"systemReserved: {gpu: '1'}":                          "systemReserved.gpu: ",
		"evictionHard: {memory.available: 101%}":              "evictionHard.memory.available: ",
		"evictionHard: {memory.available: NaN%}":              "evictionHard.memory.available: ",
		"evictionHard: {memory.free: 1Gi}":                    "evictionHard.memory.free: ",
		"reservedSystemCPUs: 0-2000000000":                    "reservedSystemCPUs: ",
		"podCIDR: 10.0.0.0":                                   "podCIDR: ",
		"tlsCertFile: /a":                                     "tlsCertFile: needs tlsPrivateKeyFile",
		"imageMaximumGCAge: 1m":                               "imageMaximumGCAge: ",
		"enforceNodeAllocatable: [pods, none]":                "enforceNodeAllocatable[1]: ",
		"enforceNodeAllocatable: [kube-reserved]":             "enforceNodeAllocatable[0]: ",
		"crashLoopBackOff: {maxContainerRestartPeriod: 6m}":   "crashLoopBackOff.maxContainerRestartPeriod: ",
		"serializeImagePulls: true\nmaxParallelImagePulls: 2": "maxParallelImagePulls: ",
		"registerWithTaints: [{key: a, effect: NoSchedule}, {key: a, effect: NoSchedule}]": "registerWithTaints[1]: repeats",

		"shutdownGracePeriodCriticalPods: 1s":                                        "shutdownGracePeriodCriticalPods: 1s must not be above shutdownGracePeriod",
		"shutdownGracePeriod: 1s\nshutdownGracePeriodByPodPriority: [{priority: 0}]": "shutdownGracePeriodByPodPriority: can't be used with",
		"shutdownGracePeriodByPodPriority: [{priority: 1}, {priority: 1}]":           "shutdownGracePeriodByPodPriority[1].priority: 1 is listed twice",
		"shutdownGracePeriodByPodPriority: [{shutdownGracePeriodSeconds: -1}]":       "shutdownGracePeriodByPodPriority[0].shutdownGracePeriodSeconds: ",

		"userNamespaces: {idsPerPod: 100000}":     "userNamespaces.idsPerPod: must be a positive multiple of 65536",
		"userNamespaces: {idsPerPod: 4294967296}": "userNamespaces.idsPerPod: ",
		"qosReserved: {cpu: 50%}":                 "qosReserved.cpu: ",
		"qosReserved: {memory: '50'}":             "qosReserved.memory: ",
		"qosReserved: {memory: 101%}":             "qosReserved.memory: ",

		"logging: {format: yaml}":                              "logging.format: ",
		"logging: {vmodule: [{filePattern: 'a=b'}]}":           "logging.vmodule[0]: ",
		"logging: {format: json, vmodule: [{filePattern: a}]}": "logging.vmodule: needs logging.format (main) to be text",
		"tracing: {samplingRatePerMillion: 1000001}":           "tracing.samplingRatePerMillion: ",
		"tracing: {endpoint: 'https://collector'}":             "tracing.endpoint: ",

		"maxPods: [":                           "yaml: line 3",
		"#" + strings.Repeat("x", maxFileSize): "is larger than 1 MiB",
	} {
		_, _, err := load(t, files{"main": header + content})
		if got := fmt.Sprint(err); !strings.HasPrefix(got, "main: "+want) || strings.Contains(got, "\n") {
			t.Errorf("%.60s: got %q, want one line starting %q", content, got, "main: "+want)
		}
	}
}

func TestBadFlags(t *testing.T) {
	for arg, want := range map[string]string{
		"--config=missing":                            "missing: no such file",
		"false":                                       `unexpected argument "false"`,
		"--config-dir=missing":                        "--config-dir: ",
		"--hostname-override=a_b":                     "not a valid node name",
		"--node-ip=10.0.0.1,10.0.0.2":                 "--node-ip: ",
		"--node-ip=10.0.0.1,::":                       "--node-ip: ",
		"--kube-reserved=cpu":                         "not of the form key=value",
		"--node-labels=a=b c":                         "--node-labels: ",
		"--node-labels=node-role.kubernetes.io/boss=": "may not give itself",
		"--register-with-taints=a=b":                  "key=value:effect",
		"--cloud-provider=aws":                        "--cloud-provider: ",
		"--feature-gates=MemoryQoS=maybe":             "MemoryQoS: must be true or false",
		"--max-pods=many":                             "must be an integer",
		"--vmodule=worker":                            "--vmodule: logging.vmodule[0]: needs a file pattern",
		"--max-podz=1":                                `unknown flag: --max-podz; did you mean "--max-pods"?`,
		"--version=v1":                                "such as v1.34.3-vendor.1",
		"--root-dir=":                                 "--root-dir: ",
		"--cgroups-per-qos=false":                     "needs cgroupsPerQOS (--cgroups-per-qos)",
		"--bootstrap-kubeconfig=a":                    "needs --kubeconfig",
		"--image-credential-provider-config=a":        "needs --image-credential-provider-bin-dir",
	} {
		if _, _, err := load(t, nil, arg); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", arg, err, want)
		}
	}
}

func TestQOSReservedNeedsItsGate(t *testing.T) {
	for gate, want := range map[string]int{"false": 0, "true": 50} {
		cfg, _, err := load(t, nil, "--qos-reserved=memory=50%", "--feature-gates=QOSReserved="+gate)
		if err != nil {
			t.Fatal(err)
		}
		equal(t, "the percentage with the gate "+gate, cfg.QOSReservedMemory, want)
	}
}

func TestWarnings(t *testing.T) {
	cfg, warnings, err := load(t, files{
		"main": header + `
maxpods: 5
podsPerCore: 1
podsPerCore: 2
authentication: {anonymus: {enabled: true}}
registerWithTaints: [{key: a, effect: NoSchedule, vaule: b}]
zzz: 1
configMapAndSecretChangeDetectionStrategy: Get
enableSystemLogQuery: false
syncFrequency: 5s
featureGates: {MemoryQos: true, KubeletInUserNamespace: true, SidecarContainers: true, NodeLogQuery: false, WatchList: false,
  SystemdWatchdog: true, ContainerStopSignals: true, KubeletServiceAccountTokenForCredentialProviders: true, PodsAPI: true}
---
port: 1
`,
		"d/a.conf": header + "volumePluginDir: /plugins",
		"d/b.yaml": header,
	}, "--containerd=/x", "--feature-gates=ImageVolume=false")
	if err != nil {
		t.Fatal(err)
	}
	equal(t, "warnings", warnings, []string{
		`main: line 6: key "podsPerCore" already set in map; the last value counts`,
		`main: only the first YAML document is read`,
		`main: unknown field "authentication.anonymus" is ignored; did you mean "anonymous"?`,
		`main: unknown field "maxpods" is ignored; did you mean "maxPods"?`,
		`main: unknown field "registerWithTaints[0].vaule" is ignored; did you mean "value"?`,
		`main: unknown field "zzz" is ignored`,
		`d/b.yaml: is not read, because a drop-in's name must end in .conf`,
		`main: unknown feature gate "MemoryQos"; did you mean "MemoryQoS"?`,
		`set, but not acted on: configMapAndSecretChangeDetectionStrategy (main), volumePluginDir (d/a.conf), featureGates.ImageVolume (--feature-gates), ` +
			`featureGates.KubeletInUserNamespace (main), --containerd`,
	})
	equal(t, "mis-cased, repeated and lost keys", []int32{cfg.MaxPods, cfg.PodsPerCore, cfg.Port}, []int32{110, 2, 10250})
	equal(t, "gates", []bool{cfg.Enabled("KubeletInUserNamespace"), cfg.Enabled("ImageVolume"), cfg.Enabled("MemoryQos"), cfg.Enabled("Unset")},
		[]bool{false, true, true, false})
}

func TestHeadersStaySecret(t *testing.T) {
	_, _, err := load(t, files{"main": header + "staticPodURLHeader: {Authorization: hunter2}"})
	if err == nil || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("the error is %v", err)
	}
	cfg, warnings, err := load(t, files{"main": header + "staticPodURLHeader: {Authorization: [hunter2]}"})
	if err != nil {
		t.Fatal(err)
	}
	if shown := strings.Join(warnings, "\n"); strings.Contains(shown, "hunter2") {
		t.Errorf("the secret is in %s", shown)
	}
	equal(t, "the original", cfg.StaticPodURLHeader["Authorization"], []string{"hunter2"})
}

func TestStaticPodURLHeaderFlag(t *testing.T) {
	cfg := mustLoad(t, files{"main": header + "staticPodURLHeader: {Old: [x]}"},
		"--manifest-url=https://pods.test/a", "--manifest-url-header=A:one, B: x:y", "--manifest-url-header=A:two")
	equal(t, "headers", cfg.StaticPodURLHeader, map[string][]string{"A": {"one", "two"}, "B": {"x:y"}})
}

func TestBadStaticPodURLIsNotQuoted(t *testing.T) {
	for flag, want := range map[string]string{
		"--manifest-url=ftp://me:hunter2@pods.test":    "--manifest-url: staticPodURL: must be",
		"--manifest-url=http://me:hunter2@pods.test:x": "--manifest-url: staticPodURL: must be",
		"--manifest-url-header=hunter2":                "--manifest-url-header: staticPodURLHeader: a header's name",
		"--manifest-url-header=Bearer hunter2:x":       "a header's name",
		"--manifest-url-header=Token:hunter2\nA:b":     "the value of Token",
	} {
		_, _, err := load(t, nil, "--manifest-url=http://pods.test", flag)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: the error is %v, want %q and no secret", flag, err, want)
		}
	}
}
