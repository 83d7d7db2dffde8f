//go:build e2e

package env

import (
	"maps"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// environ returns the variables that a container started with, of those that have the prefix.
func environ(t *testing.T, pod *testbed.Pod, container, prefix string) map[string]string {
	t.Helper()
	variables := map[string]string{}
	for entry := range strings.SplitSeq(pod.Exec(t, container, "cat /proc/1/environ"), "\x00") {
		if name, value, ok := strings.Cut(entry, "="); ok && strings.HasPrefix(name, prefix) {
			variables[name] = value
		}
	}
	return variables
}

func ref(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func fromConfigMap(object, key string, optional bool) *v1.EnvVarSource {
	return &v1.EnvVarSource{ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: ref(object), Key: key, Optional: &optional}}
}

func fromSecret(object, key string, optional bool) *v1.EnvVarSource {
	return &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: ref(object), Key: key, Optional: &optional}}
}

func fromField(path string) *v1.EnvVarSource {
	return &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}
}

func fromResource(container, name, divisor string) *v1.EnvVarSource {
	return &v1.EnvVarSource{ResourceFieldRef: &v1.ResourceFieldSelector{ContainerName: container, Resource: name, Divisor: resource.MustParse(divisor)}}
}

func TestVariablesAndCommandLine(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	api, namespace := node.Cluster.Client.CoreV1(), node.Cluster.Namespace(t)
	testbed.Create(t, api.ConfigMaps(namespace), &v1.ConfigMap{
		ObjectMeta: named("settings"),
		Data:       map[string]string{"plain": "config", "both": "config", "own": "config", "1.odd-key": "$(T_plain)"},
		BinaryData: map[string][]byte{"binary": {1}},
	})
	testbed.Create(t, api.Secrets(namespace), &v1.Secret{ObjectMeta: named("keys"), StringData: map[string]string{"both": "secret", "lines": "a\nb=ü"}})

	c := testbed.Idle("main")
	c.Command = append(c.Command, "$(T_plain)")
	c.Args = []string{"$(T_both)/$(T_later)", "$$(T_plain)", "$(T_unknown)", "$(PATH)", "$(T_plain", "$(T_1.odd-key)"}
	c.EnvFrom = []v1.EnvFromSource{
		{Prefix: "T_", ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("settings")}},
		{Prefix: "T_", SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("keys")}},
		{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("absent"), Optional: new(true)}},
		{SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("absent"), Optional: new(true)}},
	}
	c.Env = []v1.EnvVar{
		{Name: "T_own", Value: "$(T_own)+env"},
		{Name: "T_expanded", Value: "$(T_plain) $(T_later) $$(T_plain) $$$(T_plain) $ $() $T_plain $("},
		{Name: "T_later", Value: "later"},
		{Name: "T_empty"},
		{Name: "T_key", ValueFrom: fromConfigMap("settings", "1.odd-key", false)},
		{Name: "T_secret", ValueFrom: fromSecret("keys", "both", false)},
		{Name: "T_plain", ValueFrom: fromConfigMap("settings", "absent", true)},
		{Name: "T_no_map", ValueFrom: fromConfigMap("absent", "plain", true)},
		{Name: "T_no_secret", ValueFrom: fromSecret("absent", "both", true)},
		{Name: "T_no_key", ValueFrom: fromSecret("keys", "absent", true)},
	}
	pod := node.CreatePod(t, testbed.NewPod("variables", c))
	pod.WaitReady(t)

	check.Equal(t, "variables", environ(t, pod, "main", "T_"), map[string]string{
		"T_plain": "config", "T_both": "secret", "T_1.odd-key": "$(T_plain)", "T_lines": "a\nb=ü",
		"T_own": "config+env", "T_later": "later", "T_empty": "", "T_key": "$(T_plain)", "T_secret": "secret",
		"T_expanded": "config $(T_later) $(T_plain) $config $ $() $T_plain $(",
	})
	check.Equal(t, "command line", strings.Split(pod.Exec(t, "main", "cat /proc/1/cmdline"), "\x00")[3:],
		[]string{"config", "secret/later", "$(T_plain)", "$(T_unknown)", "$(PATH)", "$(T_plain", "$(T_plain)", ""})
}

func TestDownwardAPI(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	for name, hostNetwork := range map[string]bool{"own network": false, "host network": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testbed.Idle("main")
			c.Resources = v1.ResourceRequirements{
				Requests: v1.ResourceList{"cpu": resource.MustParse("15m"), "memory": resource.MustParse("20M")},
				Limits:   v1.ResourceList{"cpu": resource.MustParse("1250m"), "memory": resource.MustParse("64Mi"), "ephemeral-storage": resource.MustParse("10Mi")},
			}
			sources := map[string]*v1.EnvVarSource{
				"name": fromField("metadata.name"), "namespace": fromField("metadata.namespace"), "uid": fromField("metadata.uid"),
				"label": fromField("metadata.labels['example.com/app']"), "no_label": fromField("metadata.labels['absent']"),
				"annotation": fromField("metadata.annotations['note']"),
				"node":       fromField("spec.nodeName"), "account": fromField("spec.serviceAccountName"),
				"pod_ip": fromField("status.podIP"), "pod_ips": fromField("status.podIPs"),
				"host_ip": fromField("status.hostIP"), "host_ips": fromField("status.hostIPs"),

				"cores": fromResource("", "limits.cpu", "1"), "millicores": fromResource("", "requests.cpu", "1m"),
				"bytes": fromResource("", "limits.memory", "0"), "mebibytes": fromResource("", "requests.memory", "1Mi"),
				"storage": fromResource("", "limits.ephemeral-storage", "1Ki"), "pages": fromResource("", "limits.hugepages-2Mi", "1"),
				"no_request": fromResource("unlimited", "requests.memory", "1"),
				"node_cpu":   fromResource("unlimited", "limits.cpu", "1m"), "node_memory": fromResource("unlimited", "limits.memory", "1"),
				"node_storage": fromResource("unlimited", "limits.ephemeral-storage", "1"),
			}
			for name, source := range sources {
				c.Env = append(c.Env, v1.EnvVar{Name: "T_" + name, ValueFrom: source})
			}
			c.Env = append(c.Env, v1.EnvVar{Name: "T_url", Value: "http://$(T_pod_ip)/"})
			spec := testbed.NewPod("downward", c, testbed.Idle("unlimited"))
			spec.Labels, spec.Annotations = map[string]string{"example.com/app": "web"}, map[string]string{"note": "two\nlines"}
			spec.Spec.HostNetwork = hostNetwork
			allocatable := node.Wait(t, "aware of its disk", func(n *v1.Node) bool { return !n.Status.Allocatable.StorageEphemeral().IsZero() }).Status.Allocatable
			pod := node.CreatePod(t, spec)
			ip := pod.WaitReady(t).Status.PodIP

			check.Equal(t, "whether the pod has the node's address", ip == node.IP, hostNetwork)
			check.Equal(t, "variables", environ(t, pod, "main", "T_"), map[string]string{
				"T_name": "downward", "T_namespace": pod.Namespace, "T_uid": string(pod.UID),
				"T_label": "web", "T_no_label": "", "T_annotation": "two\nlines", "T_node": node.Name, "T_account": "default",
				"T_pod_ip": ip, "T_pod_ips": ip, "T_host_ip": node.IP, "T_host_ips": node.IP, "T_url": "http://" + ip + "/",
				"T_cores": "2", "T_millicores": "15", "T_bytes": "67108864", "T_mebibytes": "20", "T_storage": "10240", "T_pages": "0",
				"T_no_request":   "0",
				"T_node_cpu":     strconv.FormatInt(allocatable.Cpu().MilliValue(), 10),
				"T_node_memory":  strconv.FormatInt(allocatable.Memory().Value(), 10),
				"T_node_storage": strconv.FormatInt(allocatable.StorageEphemeral().Value(), 10),
			})
		})
	}
}

func TestContainerWaitsForWhatItRefersTo(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	api, namespace := node.Cluster.Client.CoreV1(), node.Cluster.Namespace(t)
	testbed.Create(t, api.Secrets(namespace), &v1.Secret{ObjectMeta: named("keys"), StringData: map[string]string{"other": "value"}})
	noMap, noKey := testbed.Idle("no-map"), testbed.Idle("no-key")
	noMap.Env = []v1.EnvVar{{Name: "T_late", ValueFrom: fromConfigMap("late", "key", false)}}
	noKey.Env = []v1.EnvVar{{Name: "T_key", ValueFrom: fromSecret("keys", "absent", false)}}
	pod := node.CreatePod(t, testbed.NewPod("waiting", noMap, noKey))

	for container, message := range map[string]string{
		"no-map": `configmap "late" not found`,
		"no-key": "couldn't find key absent in Secret " + namespace + "/keys",
	} {
		pod.WaitContainer(t, container, "waiting with "+message, func(s v1.ContainerStatus) bool {
			waiting := s.State.Waiting
			return waiting != nil && waiting.Reason == "CreateContainerConfigError" && strings.Contains(waiting.Message, message)
		})
	}
	testbed.Create(t, api.ConfigMaps(namespace), &v1.ConfigMap{ObjectMeta: named("late"), Data: map[string]string{"key": "here"}})
	pod.WaitContainer(t, "no-map", "running", func(s v1.ContainerStatus) bool { return s.State.Running != nil })
	check.Equal(t, "variables", environ(t, pod, "no-map", "T_"), map[string]string{"T_late": "here"})
}

func TestServiceVariables(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{APIServerFlags: []string{"--service-cluster-ip-range=10.96.0.0/24,fd00:96::/108"}})
	services := cluster.Client.CoreV1().Services(cluster.Namespace(t))
	http := []v1.ServicePort{{Port: 80}}
	testbed.Create(t, services, &v1.Service{ObjectMeta: named("t-dns"), Spec: v1.ServiceSpec{
		ClusterIP: "10.96.0.53", Ports: []v1.ServicePort{{Name: "plain-udp", Port: 53, Protocol: v1.ProtocolUDP}, {Name: "tls", Port: 853}},
	}})
	testbed.Create(t, services, &v1.Service{ObjectMeta: named("t-six"), Spec: v1.ServiceSpec{ClusterIP: "fd00:96::80", IPFamilies: []v1.IPFamily{v1.IPv6Protocol}, Ports: http}})
	testbed.Create(t, services, &v1.Service{ObjectMeta: named("t-headless"), Spec: v1.ServiceSpec{ClusterIP: v1.ClusterIPNone, Ports: http}})
	testbed.Create(t, services, &v1.Service{ObjectMeta: named("t-alias"), Spec: v1.ServiceSpec{Type: v1.ServiceTypeExternalName, ExternalName: "example.test"}})
	testbed.Create(t, cluster.Client.CoreV1().Services("default"), &v1.Service{ObjectMeta: named("t-elsewhere"), Spec: v1.ServiceSpec{Ports: http}})
	node := cluster.AddNode(t, testbed.NodeOptions{})

	c := testbed.Idle("main")
	c.Env = []v1.EnvVar{{Name: "T_DNS_SERVICE_PORT", Value: "mine"}, {Name: "T_URL", Value: "$(T_SIX_PORT)"}}
	spec := testbed.NewPod("linked", c)
	linked := node.CreatePod(t, spec)
	spec.Name, spec.Spec.EnableServiceLinks = "unlinked", new(false)
	unlinked := node.CreatePod(t, spec)
	linked.WaitReady(t)
	unlinked.WaitReady(t)

	link := func(name, protocol, address, port, url string) map[string]string {
		return map[string]string{name: url, name + "_PROTO": protocol, name + "_ADDR": address, name + "_PORT": port}
	}
	want := map[string]string{
		"T_DNS_SERVICE_HOST": "10.96.0.53", "T_DNS_SERVICE_PORT": "mine", "T_DNS_PORT": "udp://10.96.0.53:53",
		"T_DNS_SERVICE_PORT_PLAIN_UDP": "53", "T_DNS_SERVICE_PORT_TLS": "853",
		"T_SIX_SERVICE_HOST": "fd00:96::80", "T_SIX_SERVICE_PORT": "80", "T_SIX_PORT": "tcp://[fd00:96::80]:80",
		"T_URL": "tcp://[fd00:96::80]:80",
	}
	maps.Copy(want, link("T_DNS_PORT_53_UDP", "udp", "10.96.0.53", "53", "udp://10.96.0.53:53"))
	maps.Copy(want, link("T_DNS_PORT_853_TCP", "tcp", "10.96.0.53", "853", "tcp://10.96.0.53:853"))
	maps.Copy(want, link("T_SIX_PORT_80_TCP", "tcp", "fd00:96::80", "80", "tcp://[fd00:96::80]:80"))
	check.Equal(t, "variables with links", environ(t, linked, "main", "T_"), want)
	check.Equal(t, "variables without links", environ(t, unlinked, "main", "T_"), map[string]string{"T_DNS_SERVICE_PORT": "mine", "T_URL": "$(T_SIX_PORT)"})
	check.Equal(t, "the API server's variables", environ(t, unlinked, "main", "KUBERNETES_SERVICE_"), map[string]string{
		"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443", "KUBERNETES_SERVICE_PORT_HTTPS": "443",
	})
}
