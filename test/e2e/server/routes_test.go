//go:build e2e

package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// A port is one of a node's, with a client for it.
type port struct {
	t      *testing.T
	client *http.Client
	url    string
}

func securePort(t *testing.T, node *testbed.Node) port { return port{t, admin(t, node), node.URL()} }

func readOnlyPort(t *testing.T, node *testbed.Node) port {
	return port{t, http.DefaultClient, "http://" + net.JoinHostPort(node.IP, "10255")}
}

// ask takes a route such as "GET /pods".
func (p port) ask(route string) (code int, body string) {
	p.t.Helper()
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(p.t.Context(), method, p.url+path, nil)
	check.Must(p.t, err)
	code, body, err = send(p.client, request)
	check.Must(p.t, err)
	return code, body
}

// expect checks the status and the whole body.
func (p port) expect(route string, status int, want string) {
	p.t.Helper()
	if code, body := p.ask(route); code != status || body != want {
		p.t.Errorf("%.200s: got %d %.400q, want %d %.400q", route, code, body, status, want)
	}
}

// expectPart checks the status, and that the body has part in it. It returns the body.
func (p port) expectPart(route string, status int, part string) string {
	p.t.Helper()
	code, body := p.ask(route)
	if code != status || !strings.Contains(body, part) {
		p.t.Errorf("%.200s: got %d %.400q, want %d with %q", route, code, body, status, part)
	}
	return body
}

// startHalfDonePod returns a pod whose container "main" runs, and whose container "done" has exited.
func startHalfDonePod(t *testing.T, node *testbed.Node) (pod *v1.Pod, path string) {
	t.Helper()
	spec := testbed.NewPod("half", testbed.Idle("main"), testbed.Shell("done", "seq 3"))
	spec.Spec.RestartPolicy = v1.RestartPolicyNever
	pod = node.CreatePod(t, spec).Wait(t, "half done", func(pod *v1.Pod) bool {
		return testbed.ContainerStatus(pod, "main").Ready && testbed.ContainerStatus(pod, "done").State.Terminated != nil
	})
	return pod, pod.Namespace + "/" + pod.Name
}

func TestRunRoute(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	pod, path := startHalfDonePod(t, node)
	https, run := securePort(t, node), "POST /run/"+path
	https.expect(run+"/main?cmd=echo+$HOME+'a%3Bb'", 200, "$HOME 'a;b'\n")
	https.expect(run+"/"+string(pod.UID)+"/main?cmd=echo+hello", 200, "hello\n")
	https.expect(run+"/main?cmd=true", 200, "")
	https.expect(run+"/main?cmd=ls+/absent", 500, "command 'ls /absent' exited with 1: ls: /absent: No such file or directory\n")
	https.expectPart(run+"/main?cmd=absent", 500, "executable file not found")
	https.expectPart(run+"/main", 500, "")
	https.expect(run+"/done?cmd=true", 500, `container not found ("done")`)
	https.expect(run+"/absent?cmd=true", 500, `container not found ("absent")`)
	https.expect("POST /run/default/absent/main?cmd=true", 404, "pod does not exist")
	https.expect("GET /run/"+path+"/main?cmd=true", 405, "405: Method Not Allowed")
}

func TestRunningPodsRoute(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	pod, _ := startHalfDonePod(t, node)
	want := v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}}
	for _, c := range node.Runtime.Containers(t, pod.UID) {
		if c.Metadata.Name == "main" {
			want.Spec.Containers = []v1.Container{{Name: "main", Image: c.Image.Image}}
		}
	}
	https := securePort(t, node)
	for _, route := range []string{"GET /runningpods", "GET /runningpods/"} {
		var list v1.PodList
		check.Must(t, json.Unmarshal([]byte(https.expectPart(route, 200, `"kind":"PodList"`)), &list))
		others := func(listed v1.Pod) bool { return listed.UID != pod.UID }
		check.Equal(t, route, slices.DeleteFunc(list.Items, others), []v1.Pod{want})
	}
	https.expect("POST /runningpods/", 405, "405: Method Not Allowed")
}

func TestCheckpointRoute(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNodeOn(t, testbed.Containerd2)
	_, path := startHalfDonePod(t, node)
	https, checkpoint := securePort(t, node), "POST /checkpoint/"+path
	https.expect("POST /checkpoint/default/absent/main", 404, "pod does not exist")
	https.expect(checkpoint+"/absent", 404, "container absent does not exist")
	https.expect(checkpoint+"/main?timeout=soon", 404, "cannot parse value of timeout parameter")
	https.expect(checkpoint+"/done", 500, "checkpointing of "+path+"/done failed (container done not found)")
	https.expect("GET /checkpoint/"+path+"/main", 405, "405: Method Not Allowed")

	wantArchives := 0
	if _, err := exec.LookPath("criu"); err == nil {
		wantArchives = 1
		https.expectPart(checkpoint+"/main?timeout=600", 200, `{"items":["`+node.RootDir+"/checkpoints/checkpoint-half_")
	} else {
		failure := "checkpointing of " + path + "/main failed (rpc error: code = Unknown desc = failed to checkpoint container"
		t.Log(https.expectPart(checkpoint+"/main?timeout=600", 500, failure))
	}
	archives, err := os.ReadDir(filepath.Join(node.RootDir, "checkpoints"))
	check.Must(t, err)
	check.Equal(t, "archives", len(archives), wantArchives)
}

func TestTailParameterAndPostedSummary(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	_, path := startHalfDonePod(t, node)
	https, logs := securePort(t, node), "GET /containerLogs/"+path+"/done"
	https.expect(logs+"?tail=1", 200, "3\n")
	https.expect(logs+"?tail=2&tailLines=1", 200, "2\n3\n")
	https.expect(logs+"?tail=all&tailLines=1", 200, "1\n2\n3\n")
	https.expect(logs+"?tail=&tailLines=1", 200, "3\n")
	https.expectPart(logs+"?tail=some", 400, "")

	https.expectPart("POST /stats/summary?only_cpu_and_memory=true", 200, node.Name)
	response, err := https.client.PostForm(node.URL()+"/stats/summary", map[string][]string{"only_cpu_and_memory": {"true"}})
	check.Must(t, err)
	defer response.Body.Close()
	var summary struct{ Node map[string]json.RawMessage }
	check.Must(t, json.NewDecoder(response.Body).Decode(&summary))
	if summary.Node["memory"] == nil || summary.Node["fs"] != nil {
		t.Errorf("a form that asks for only CPU and memory got %s", summary.Node)
	}
}

// writeNodeLogs fills the bed's own /var/log with files whose names begin with prefix.
func writeNodeLogs(t *testing.T, prefix string) {
	t.Helper()
	base, outside := "/var/log/"+prefix, filepath.Join(t.TempDir(), "outside")
	check.Must(t, errors.Join(
		os.Mkdir(base+"dir", 0o755),
		os.WriteFile(base+"dir/"+prefix+"dir.log", []byte("nested\n"), 0o600),
		os.WriteFile(base+"bare", []byte("bare\n"), 0o600),
		os.WriteFile(base+"app.log", []byte("one\ntwo\n"), 0o600),
		os.Symlink(base+"app.log", base+"dir/link.log"),
		os.WriteFile(outside, []byte("outside\n"), 0o600),
		os.Symlink(outside, base+"outside.log"),
	))
}

func TestNodeLogFiles(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	writeNodeLogs(t, "f-")
	https := securePort(t, node)
	https.expectPart("GET /logs", 200, `<a href="f-dir/">f-dir/</a>`)
	https.expectPart("GET /logs/f-dir", 200, `<a href="link.log">link.log</a>`)
	https.expect("GET /logs/f-app.log", 200, "one\ntwo\n")
	https.expect("GET /logs/f-dir/link.log", 200, "one\ntwo\n")
	https.expect("GET /logs/absent", 404, "404 page not found\n")
	https.expect("POST /logs/f-app.log", 405, "405: Method Not Allowed")
	https.expectPart("GET /logs/?query=f-app", 200, `<a href="f-dir/">`) // Queries are off by default.
	check.Equal(t, "through the API server", node.Cluster.Kubectl(t, "get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/logs/f-bare"), "bare\n")

	testbed.DiffersFromKubelet(t, "the kubelet follows a link out of /var/log")
	https.expect("GET /logs/f-outside.log", 404, "404 page not found\n")
}

func TestNodeLogQuery(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Flags:  []string{"--feature-gates=NodeLogQuery=true"},
		Config: func(c *kubeletconfig.KubeletConfiguration) { c.EnableSystemLogQuery = new(true) },
	})
	writeNodeLogs(t, "q-")
	https := securePort(t, node)
	https.expect("GET /logs/q-app.log", 200, "one\ntwo\n")
	https.expect("GET /logs/q-dir/?query=q-app", 406, "path not allowed in query mode\n")
	for query, want := range map[string]string{
		"query=q-app":              "one\ntwo\n",
		"query=q-bare&query=q-app": "bare\none\ntwo\n",
		"query=q-dir/q-dir.log":    "nested\n",
		"query=q-dir":              "nested\n",
		"query=absent":             "\nlog not found for absent\n",
		"query=q-app&tailLines=1":  "\noptions present and query resolved to log files for [q-app]\ntry without specifying options\n",
	} {
		https.expect("GET /logs/?"+query, 200, want)
	}
	for query, want := range map[string]string{
		"query=+":                 `query: Invalid value: [" "]: may not be empty`,
		"query=a&sinceTime=today": `sinceTime: Invalid value: "today": invalid time format`,
		"query=a&tailLines=all":   `tailLines: Invalid value: "all": strconv.Atoi: parsing "all": invalid syntax`,
	} {
		https.expect("GET /logs/?"+query, 400, want+"\n")
	}
	for query, want := range map[string]string{
		"tailLines=1":                             "query: Required value: cannot be empty with options",
		"query=a%3Bb":                             `query: Invalid value: "a;b": input contains unsupported characters`,
		"query=" + strings.Repeat("a", 257):       "length must be less than",
		"query=a&query=b&query=c&query=d&query=e": "query: Too many: 5: must have at most 4 items",
		"query=a&query=/b":                        `query: Invalid value: "[/b], [a]": cannot specify a file and service`,
		"query=/a&query=/b":                       `query: Invalid value: ["/a","/b"]: cannot specify more than one file`,
		"query=/a&boot=0":                         `query: Invalid value: ["/a"]: cannot specify file with options`,
		"query=q-dir/absent":                      "no such file or directory",
		"query=../log/q-app.log":                  `query: Invalid value: ["../log/q-app.log"]`,
		"query=./q-outside.log":                   `query: Invalid value: ["./q-outside.log"]`,
		"query=a&boot=1":                          "boot: Invalid value: 1: must be less than 1",
		"query=a&tailLines=100001":                "tailLines: Invalid value: 100001: must be between 0 and 100000, inclusive",
		"query=a&pattern=(":                       `pattern: Invalid value: "(": error parsing regexp: missing closing )`,

		"query=a&sinceTime=2020-01-02T00:00:00Z&untilTime=2020-01-01T00:00:00Z": "untilTime: Invalid value: \"2020-01-01T00:00:00Z\": must be after `sinceTime`",
	} {
		https.expectPart("GET /logs/?"+query, 406, want)
	}

	testbed.DiffersFromKubelet(t, "kubelet 1.34 refuses a file that begins with a slash, and says where a link leads out of /var/log")
	https.expect("GET /logs/?query=/q-app.log", 200, "one\ntwo\n")
	https.expect("GET /logs/?query=q-outside", 200, "\nlog not found for q-outside\n")
}

func TestReadOnlyPortAndSwitches(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Flags: []string{"--feature-gates=ContainerCheckpoint=false"},
		Config: func(c *kubeletconfig.KubeletConfiguration) {
			c.ReadOnlyPort = 10255
			c.EnableSystemLogHandler = new(false)
			c.EnableProfilingHandler = new(false)
		},
	})
	expectNoDebugging := func(p port) {
		t.Helper()
		for _, route := range []string{
			"POST /run/a/b/c", "POST /exec/a/b/c", "POST /attach/a/b/c", "POST /portForward/a/b",
			"GET /containerLogs/a/b/c", "GET /runningpods/", "GET /logs/", "GET /debug/pprof/heap",
		} {
			p.expect(route, 405, "Debug endpoints are disabled.\n")
		}
		p.expect("POST /checkpoint/a/b/c", 404, "404 page not found\n")
	}

	https := securePort(t, node)
	https.expect("GET /logs/", 405, "logs endpoint is disabled.\n")
	https.expect("GET /debug/pprof/heap", 405, "profiling endpoint is disabled.\n")
	https.expect("POST /checkpoint/a/b/c", 404, "404 page not found\n")

	plain := readOnlyPort(t, node)
	testbed.Eventually(t, "the read-only port to open", func(ctx context.Context) error {
		_, err := get(ctx, plain.client, plain.url+"/healthz")
		return err
	})
	plain.expectPart("GET /pods", 200, `"kind":"PodList"`)
	plain.expectPart("GET /stats/summary?only_cpu_and_memory=true", 200, node.Name)
	plain.expectPart("POST /stats/summary?only_cpu_and_memory=true", 200, node.Name)
	plain.expectPart("GET /metrics", 200, fmt.Sprintf("kubelet_node_name{node=%q} 1", node.Name))
	for _, path := range []string{"/resource", "/cadvisor", "/probes"} {
		plain.expectPart("GET /metrics"+path, 200, "")
	}
	plain.expect("GET /configz", 404, "404 page not found\n")
	expectNoDebugging(plain)

	node.StopAgent(t)
	node.Flags = append(node.Flags, "--feature-gates=ContainerCheckpoint=true", "--enable-debugging-handlers=false")
	node.StartAgent(t)
	expectNoDebugging(securePort(t, node))
}
