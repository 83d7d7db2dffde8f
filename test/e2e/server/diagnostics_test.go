//go:build e2e

package server

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// ask sends an administrator's request, such as "GET /healthz", and returns the answer.
func ask(t *testing.T, node *testbed.Node, route string, header http.Header) (int, string) {
	t.Helper()
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(t.Context(), method, node.URL()+path, nil)
	check.Must(t, err)
	request.Header = header
	code, answer, err := send(admin(t, node), request)
	check.Must(t, err)
	return code, answer
}

func TestNamedHealthChecks(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	_, verbose := ask(t, node, "GET /healthz?verbose&exclude=absent", nil)
	check.Contains(t, "/healthz", verbose, "[+]ping ok\n[+]log ok\n[+]syncloop ok\n")
	check.Contains(t, "/healthz", verbose, "[+]device-plugin ok\nwarn: some health checks cannot be excluded: no matches for \"absent\"\nhealthz check passed\n")
	_, excluded := ask(t, node, "GET /healthz?verbose&exclude=log", nil)
	check.Contains(t, "/healthz", excluded, "[+]log excluded: ok\n")

	_, slis := ask(t, node, "GET /metrics/slis", nil)
	check.Contains(t, "/metrics/slis", slis, "\nprocess_start_time_seconds ")
	for _, name := range []string{"ping", "log", "syncloop", "device-plugin"} {
		_, alone := ask(t, node, "GET /healthz/"+name, nil)
		check.Equal(t, name, alone, "ok")
		check.Contains(t, "/metrics/slis", slis, `kubernetes_healthcheck{name="`+name+`",type="healthz"} 1`)
		check.Contains(t, "/metrics/slis", slis, `kubernetes_healthchecks_total{name="`+name+`",status="success",type="healthz"} `)
	}
}

type logEntry struct {
	TS          float64
	Caller, Err string
	V           *int
	// Reflector is in client-go's entries about its watches.
	Reflector string
}

// jsonLog returns the agent's entries so far. A line that is not one fails the test.
func jsonLog(t *testing.T, node *testbed.Node) (entries []logEntry) {
	t.Helper()
	for line := range strings.Lines(node.AgentLog(t)) {
		if !strings.HasSuffix(line, "\n") {
			break // It is being written.
		}
		if strings.HasPrefix(line, "=== ") {
			continue // The bed notes each start.
		}
		var entry logEntry
		err := json.Unmarshal([]byte(line), &entry)
		if testbed.IsKubelet() && entry.Caller == "" {
			continue // It warns in text of the flags that it deprecates, and has no caller for net/http.
		}
		if err != nil || entry.TS < 1e12 || !strings.Contains(entry.Caller, ".go:") {
			t.Fatalf("the log has the line %q", line)
		}
		entries = append(entries, entry)
	}
	return entries
}

func enablePages(c *kubeletconfig.KubeletConfiguration) {
	c.FeatureGates["ComponentStatusz"] = true
	c.FeatureGates["ComponentFlagz"] = true
}

func TestPagesAndJSONLog(t *testing.T) {
	t.Parallel()
	manifests := testbed.NewManifestServer(t)
	manifests.Serve(t)
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Flags: []string{"--logging-format=json", "--v=2", "--max-pods=42", "--storage-driver-password=" + testbed.ManifestServerSecret},
		Config: func(c *kubeletconfig.KubeletConfiguration) {
			manifests.Configure(c)
			enablePages(c)
		},
	})
	plainText := http.Header{"Accept": {"text/plain"}}
	for route, want := range map[string]string{
		"GET /statusz": `^\nkubelet statusz\nWarning: .*\n\nStarted.*\nUp[:= ]+0 hr \d\d min \d\d sec\nGo version[:= ]+go.*\nBinary version[:= ]+1\.34\.3.*\nEmulation version[:= ]+1\.34\n`,
		"GET /flagz":   `^\nkubelet flags\nWarning: .*\n\n(.*\n)+max-pods[:= ]+42\n`,
	} {
		if _, page := ask(t, node, route, plainText); !regexp.MustCompile(want).MatchString(page) {
			t.Errorf("%s answered %s", route, page)
		}
		code, _ := ask(t, testbed.SharedNode(t), route, plainText)
		check.Equal(t, route+" without its gate", code, http.StatusNotFound)
	}

	isDetail := func(entry logEntry) bool { return entry.Reflector != "" && entry.V != nil && *entry.V > 2 }
	check.Equal(t, "client-go's details are logged at first", slices.ContainsFunc(jsonLog(t, node), isDetail), false)
	answer, err := node.Cluster.TryKubectl(t, "6", "replace", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/debug/flags/v", "-f", "-")
	check.Must(t, err)
	check.Equal(t, "the answer", answer, "successfully set klog.logging.verbosity to 6\n")
	node.CreatePod(t, testbed.NewPod("logged", testbed.Idle("main")))
	testbed.Eventually(t, "client-go to log the watch of the pod's ConfigMap", func(context.Context) error {
		if !slices.ContainsFunc(jsonLog(t, node), isDetail) {
			return errors.New("it has not")
		}
		return nil
	})

	testbed.DiffersFromKubelet(t, "the kubelet shows secrets at /flagz")
	_, flags := ask(t, node, "GET /flagz", plainText)
	check.Contains(t, "/flagz", flags, "\nmanifest-url=http://")
	check.Equal(t, "a secret is shown", strings.Contains(flags, testbed.ManifestServerSecret), false)

	node.StopAgent(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) { c.TLSCertFile = "/absent" })
	node.FailToStartAgent(t)
	entries := jsonLog(t, node)
	check.Contains(t, "the last entry's error", entries[len(entries)-1].Err, "/absent")
}
