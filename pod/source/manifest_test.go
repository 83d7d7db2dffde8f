package source

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const testNode = "Node-1"

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func sample(t testing.TB, name string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join("testdata", name))
	check.Must(t, err)
	return string(content)
}

func parse(t testing.TB, text string) *manifest {
	t.Helper()
	m, err := parseManifest([]byte(text), testNode)
	check.Must(t, err)
	return m
}

// podText is a manifest that is still valid without its last line.
func podText(name, image string) string {
	return fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata:\n  name: %s\nspec:\n  containers:\n  - name: main\n    image: %s\n    workingDir: /work\n", name, image)
}

func TestManifestBecomesAStaticPod(t *testing.T) {
	pod := parse(t, sample(t, "valid/minimal.yaml")).pod
	check.Equal(t, "name", nameOf(pod).String(), "default/web-node-1")
	check.Equal(t, "node", pod.Spec.NodeName, testNode)
	// If this changes, upgrading the agent restarts every static pod.
	check.Equal(t, "UID", pod.UID, "729d3893472b3a9d56eb30be46dfbc2d")
	check.Equal(t, "annotations", pod.Annotations, map[string]string{nodekit.HashAnnotation: string(pod.UID)})
	check.Equal(t, "tolerations", pod.Spec.Tolerations, []v1.Toleration{{Operator: "Exists", Effect: "NoExecute"}})

	elsewhere, err := parseManifest([]byte(sample(t, "valid/minimal.yaml")), "node-2")
	check.Must(t, err)
	if changed := parse(t, sample(t, "valid/minimal.yaml")+"      tty: true\n"); changed.pod.UID == pod.UID || elsewhere.pod.UID == pod.UID {
		t.Error("another spec or node has the same UID")
	}
}

func TestExportedPodLosesWhatTheServerSet(t *testing.T) {
	pod := parse(t, `
apiVersion: v1
kind: Pod
metadata: {name: web, uid: mine, resourceVersion: "7", deletionTimestamp: "2020-01-01T00:00:00Z", annotations: {kubernetes.io/config.mirror: x}}
spec: {nodeName: other, containers: [{name: main, image: a}]}
status: {phase: Failed}
`).pod
	check.Equal(t, "annotations", pod.Annotations, map[string]string{nodekit.HashAnnotation: "mine"})
	check.Equal(t, "status", pod.Status, v1.PodStatus{})
	if pod.UID != "mine" || pod.ResourceVersion != "" || pod.DeletionTimestamp != nil || pod.Spec.NodeName != testNode {
		t.Errorf("got %+v on node %s", pod.ObjectMeta, pod.Spec.NodeName)
	}
}

func TestManifestsAsPeopleSaveThem(t *testing.T) {
	clean := sample(t, "valid/minimal.yaml")
	compact, err := yaml.YAMLToJSON([]byte(clean))
	check.Must(t, err)
	tabbed, err := json.MarshalIndent(json.RawMessage(compact), "", "\t")
	check.Must(t, err)
	crlf := strings.NewReplacer("\n", "\r\n").Replace
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf(clean))
	check.Must(t, err)

	for name, text := range map[string]string{
		"CRLF":                  crlf(clean),
		"byte-order mark":       "\ufeff" + clean,
		"UTF-16":                utf16,
		"leading separator":     "---\n" + clean,
		"all at once":           "\ufeff" + crlf("# Source: web.yaml\n\n--- # the pod\n"+clean+"---\n# nothing\n"),
		"end marker":            clean + "...\n",
		"comments":              strings.Replace(clean, "spec:\n", "# what runs\nspec:   # here\n\n", 1),
		"keys in another order": strings.Replace(clean, "apiVersion: v1\n", "", 1) + "apiVersion: 'v1'",
		"empty status":          clean + "status: {}\n",
		"JSON":                  string(compact),
		"JSON from Notepad":     "\ufeff\r\n" + crlf(string(tabbed)),
		"JSON with escapes":     strings.Replace(string(compact), "ü", `\u00fc`, 1),
	} {
		t.Run(name, func(t *testing.T) {
			m := parse(t, text)
			check.Equal(t, "pod", m.pod, parse(t, clean).pod)
			check.Equal(t, "warnings", len(m.ignored), 0)
		})
	}
}

// The API server is the judge of the rest: see test/e2e/static.
func TestDefaults(t *testing.T) {
	spec := parse(t, sample(t, "valid/everything.yaml")).pod.Spec
	web := spec.Containers[0]
	check.Equal(t, "restart policy", spec.RestartPolicy, v1.RestartPolicyAlways)
	check.Equal(t, "port", web.Ports[0], v1.ContainerPort{ContainerPort: 80, HostPort: 80, Protocol: "TCP"})
	check.Equal(t, "requests", web.Resources.Requests.Cpu().String()+" "+web.Resources.Requests.Memory().String(), "500m 1Gi")
	check.Equal(t, "probe period", web.LivenessProbe.PeriodSeconds, 10)
	check.Equal(t, "pull policy of :latest", web.ImagePullPolicy, v1.PullAlways)
	check.Equal(t, "pull policy of a digest", spec.Containers[1].ImagePullPolicy, v1.PullIfNotPresent)
}

func TestErrorsNameTheField(t *testing.T) {
	var cases []struct {
		Field           string
		Spec, Container map[string]any
	}
	check.Must(t, yaml.Unmarshal([]byte(sample(t, "invalid.yaml")), &cases))
	for _, c := range cases {
		container := map[string]any{"name": "main", "image": "app"}
		spec := map[string]any{"containers": []any{container}}
		maps.Copy(container, c.Container)
		maps.Copy(spec, c.Spec)
		content, err := yaml.Marshal(map[string]any{"apiVersion": "v1", "kind": "Pod", "metadata": map[string]any{"name": "p"}, "spec": spec})
		check.Must(t, err)
		_, err = parseManifest(content, testNode)
		wantError(t, err, c.Field+": ")
	}
}

func TestFilesThatAreNotOnePod(t *testing.T) {
	good := podText("web", "app")
	limited := func(cpu string) string { return good + "    resources: {limits: {cpu: '" + cpu + "'}}\n" }
	for _, c := range []struct{ text, want string }{
		{"", "is empty"},
		{"# later\n---\n", "is empty"},
		{"Put manifests here.", "must hold a Pod"},
		{"- a\n- b\n", "must hold a Pod"},
		{"a: \xfc\n", "UTF-8"},
		{good + "\tx: 1\n", "line 10"},
		{good + "---\n" + good, "several documents"},
		{strings.Replace(good, "Pod", "Deployment", 1), `kind: Unsupported value: "Deployment"`},
		{strings.Replace(good, "Pod", "[Pod]", 1), "kind: Unsupported value"},
		{strings.Replace(good, "apiVersion: v1\n", "", 1), "apiVersion: Required"},
		{podText("", "app"), "metadata.name: Required"},
		{podText("../web", "app"), "metadata.name: Invalid"},
		{podText("web\n  namespace: a/b", "app"), "metadata.namespace: Invalid"},
		{podText("web\n  uid: ../x", "app"), "metadata.uid: Invalid"},
		{limited("1e999999999"), "resources.limits.cpu: Invalid"},
		{limited("1e-999999999"), "resources.limits.cpu: Invalid"},
		{limited(strings.Repeat("9", 1<<16)), "resources.limits.cpu: Invalid"},
		{good + strings.Repeat("  - {}\n", 50), " more"},
	} {
		_, err := parseManifest([]byte(c.text), testNode)
		wantError(t, err, c.want)
	}
}

func TestLostTextIsReported(t *testing.T) {
	m := parse(t, podText("web", "first")+"    image: second\n    Command: [x]\n")
	check.Equal(t, "image", m.pod.Spec.Containers[0].Image, "second")
	check.Equal(t, "warnings", fmt.Sprint(m.ignored),
		`[unknown field "spec.containers[0].Command" line 10: key "image" already set in map; the last value counts]`)
}

func FuzzManifest(f *testing.F) {
	for _, name := range []string{"minimal", "everything", "pod-level"} {
		f.Add([]byte(sample(f, "valid/"+name+".yaml")))
	}
	f.Add([]byte(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": [null], "volumes": [null]}}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		m, err := parseManifest(content, testNode)
		if err != nil {
			return
		}
		// These become parts of paths.
		parts := []string{m.pod.Namespace, m.pod.Name, string(m.pod.UID), m.pod.Spec.Containers[0].Name}
		for _, volume := range m.pod.Spec.Volumes {
			parts = append(parts, volume.Name)
		}
		for _, part := range parts {
			if !filepath.IsLocal(part) || strings.ContainsAny(part, "/_\n\x00") {
				t.Errorf("accepted the name %q", part)
			}
		}
		again := m.pod.DeepCopy()
		setDefaults(again)
		check.Equal(t, "pod after defaulting it again", again, m.pod)
	})
}
