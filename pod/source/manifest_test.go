package source

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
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

func parseAll(t testing.TB, text string) *manifest {
	t.Helper()
	m, err := parseManifest([]byte(text), testNode, nodekit.SourceFile)
	check.Must(t, err)
	return m
}

// parse returns the only pod of a file.
func parse(t testing.TB, text string) *staticPod {
	t.Helper()
	pods := parseAll(t, text).pods
	check.Equal(t, "number of pods", len(pods), 1)
	return pods[0]
}

// podsText has a document for each "name:image".
func podsText(pods ...string) string {
	var documents []string
	for _, pod := range pods {
		name, image, _ := strings.Cut(pod, ":")
		documents = append(documents, podText(name, image))
	}
	return strings.Join(documents, "---\n")
}

// listText is a list of this kind, with the given YAML as its items.
func listText(kind string, items ...string) string {
	text := "apiVersion: v1\nkind: " + kind + "\nitems:\n"
	for _, item := range items {
		text += "- " + strings.ReplaceAll(strings.TrimSpace(item), "\n", "\n  ") + "\n"
	}
	return text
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

	elsewhere, err := parseManifest([]byte(sample(t, "valid/minimal.yaml")), "node-2", nodekit.SourceFile)
	check.Must(t, err)
	if changed := parse(t, sample(t, "valid/minimal.yaml")+"      tty: true\n"); changed.pod.UID == pod.UID || elsewhere.pods[0].pod.UID == pod.UID {
		t.Error("another spec or node has the same UID")
	}
}

// If this fails, upgrading the agent restarts static pods: a library has changed how it reads
// YAML or writes JSON. The data has no defaults, and a field that k8s.io/api lacks.
func TestUIDDependsOnTheDataAlone(t *testing.T) {
	const text = `
kind: Pod
apiVersion: v1
metadata: {name: web, creationTimestamp: null, annotations: {text: "<ü> & \L\t"}}
spec:
  fromTheFuture: {small: 0.0000001, big: 9007199254740993}
  containers:
  - name: &name main
    image: app
    tty: yes
    resources: {limits: {memory: 1e9, cpu: .5}}
    args:
    - |
      a
    - >-
      b
      c
  volumes: [{name: *name, downwardAPI: {defaultMode: 0644}}]
status: {phase: Running}
`
	const data = `{"apiVersion":"v1","kind":"Pod","metadata":{"annotations":{"text":"\u003cü\u003e \u0026 \u2028\t"},"creationTimestamp":null,"name":"web"},` +
		`"spec":{"containers":[{"args":["a\n","b c"],"image":"app","name":"main","resources":{"limits":{"cpu":0.5,"memory":1000000000}},"tty":true}],` +
		`"fromTheFuture":{"big":9007199254740993,"small":1e-7},"volumes":[{"downwardAPI":{"defaultMode":420},"name":"main"}]}}`
	sum := sha256.Sum256([]byte(testNode + "\x00" + data))
	check.Equal(t, "UID", string(parse(t, text).pod.UID), hex.EncodeToString(sum[:16]))
	check.Equal(t, "UID", parse(t, text).pod.UID, "86e0de6905a56892ee3779f8f7f86595")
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
			check.Equal(t, "pod", parse(t, text).pod, parse(t, clean).pod)
			check.Equal(t, "warnings", len(parseAll(t, text).ignored), 0)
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
		_, err = parseManifest(content, testNode, nodekit.SourceFile)
		wantError(t, err, c.Field+": ")
	}
}

func TestFilesThatAreRefused(t *testing.T) {
	good := podText("web", "app")
	limited := func(cpu string) string { return good + "    resources: {limits: {cpu: '" + cpu + "'}}\n" }
	for _, c := range []struct{ text, want string }{
		{"", "is empty"},
		{"# later\n---\n", "is empty"},
		{"Put manifests here.", "must hold a Pod"},
		{"- a\n- b\n", "must hold a Pod"},
		{"a: \xfc\n", "UTF-8"},
		{good + "\tx: 1\n", "line 10"},
		{podsText("web:a", "web:b"), "document 2: metadata.name: pod default/web-node-1 is described twice"},
		{podText("a\n  uid: u", "app") + "---\n" + podText("b\n  uid: u", "app"), "document 2: metadata.uid: u is used twice"},
		{podsText("a:app", "b:''", "c:app"), "document 2: spec.containers[0].image: Required"},
		{good + "---\nkind: [", "document 2: "},
		{good + "---\n" + listText("List", podText("a", "app"), podText("b", "''")), "document 2: items[1]: spec.containers[0].image: Required"},
		{listText("List", strings.Replace(good, "kind: Pod\n", "", 1)), "items[0].kind: Required"},
		{listText("PodList", strings.Replace(good, "Pod", "Service", 1)), `items[0].kind: Unsupported value: "Service"`},
		{listText("List", listText("List", good)), `items[0].kind: Unsupported value: "List"`},
		{listText("List", "null"), "items[0]: Invalid value: must be a Pod"},
		{listText("List") + "  a: b\n", "items: Invalid value: must be an array"},
		{strings.Replace(listText("List", good), "items", "Items", 1), "items: Required"},
		{listText("PodList", slices.Repeat([]string{"{}"}, maxManifestPods+1)...), "more than 1000 pods"},
		{strings.Repeat(listText("PodList", slices.Repeat([]string{"{}"}, 600)...)+"---\n", 2), "more than 1000 pods"},
		{strings.Repeat("{}\n", maxManifestPods+1), "more than 1000 pods"},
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
		_, err := parseManifest([]byte(c.text), testNode, nodekit.SourceFile)
		wantError(t, err, c.want)
	}
}

func TestLostTextIsReported(t *testing.T) {
	m := parseAll(t, podText("web", "first")+"    image: second\n    Command: [x]\n")
	check.Equal(t, "image", m.pods[0].pod.Spec.Containers[0].Image, "second")
	check.Equal(t, "warnings", fmt.Sprint(m.ignored),
		`[unknown field "spec.containers[0].Command" line 10: key "image" already set in map; the last value counts]`)

	m = parseAll(t, podsText("a:one", "b:one")+"    image: second\n    Command: [x]\n")
	check.Equal(t, "warnings about a later document", fmt.Sprint(m.ignored),
		`[document 2: unknown field "spec.containers[0].Command" line 20: key "image" already set in map; the last value counts]`)
}

// A pod has the UID that it would have in a file of its own.
func TestFormsOfSeveralPods(t *testing.T) {
	a, b := podText("a", "one"), podText("b", "two")
	asJSON := func(text string) string {
		data, err := yaml.YAMLToJSON([]byte(text))
		check.Must(t, err)
		return string(data)
	}
	bare := strings.TrimPrefix(b, "apiVersion: v1\nkind: Pod\n")
	for name, text := range map[string]string{
		"documents":           a + "---\n" + b,
		"documents with CR":   strings.ReplaceAll(a+"---\n"+b, "\n", "\r"),
		"documents from Helm": "\ufeff" + strings.ReplaceAll("---\n# Source: a\n"+a+"---\n---\n"+b+"---\n", "\n", "\r\n"),
		"JSON documents":      asJSON(a) + "\n" + asJSON(b),
		"List":                listText("List", a, b) + "metadata: {resourceVersion: ''}\n",
		"PodList":             listText("PodList", a, bare),
		"PodList in JSON":     asJSON(listText("PodList", a, bare)),
		"mixed":               a + "---\n" + listText("List") + "---\n" + listText("List", b),
	} {
		t.Run(name, func(t *testing.T) {
			m := parseAll(t, text)
			var pods []*v1.Pod
			for _, p := range m.pods {
				pods = append(pods, p.pod)
			}
			check.Equal(t, "pods", pods, []*v1.Pod{parse(t, a).pod, parse(t, b).pod})
			check.Equal(t, "warnings", len(m.ignored), 0)
		})
	}
}

func FuzzManifest(f *testing.F) {
	for _, name := range []string{"minimal", "everything", "pod-level"} {
		f.Add([]byte(sample(f, "valid/"+name+".yaml")))
	}
	f.Add([]byte(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": [null], "volumes": [null]}}`))
	f.Add([]byte(podText("a", "one") + "---\n" + listText("PodList", podText("b", "one"))))
	f.Fuzz(func(t *testing.T, content []byte) {
		parseLeniently(content, testNode, nodekit.SourceFile) // It must not panic.
		m, err := parseManifest(content, testNode, nodekit.SourceFile)
		if err != nil || len(m.pods) == 0 {
			return
		}
		pod := m.pods[len(m.pods)-1].pod
		// These become parts of paths.
		parts := []string{pod.Namespace, pod.Name, string(pod.UID), pod.Spec.Containers[0].Name}
		for _, volume := range pod.Spec.Volumes {
			parts = append(parts, volume.Name)
		}
		for _, part := range parts {
			if !filepath.IsLocal(part) || strings.ContainsAny(part, "/_\n\x00") {
				t.Errorf("accepted the name %q", part)
			}
		}
		again := pod.DeepCopy()
		setDefaults(again)
		check.Equal(t, "pod after defaulting it again", again, pod)
	})
}
