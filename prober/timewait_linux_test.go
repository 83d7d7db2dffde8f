package prober_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/prober"
)

// kubernetes#89898
func TestHTTPProbesLeaveNothingInTimeWait(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	port := portOf(server.Listener)
	// A line has the local address, the remote address and the state, where 06 is TIME_WAIT.
	waiting := regexp.MustCompile(fmt.Sprintf(`:%04X (\S+ )?06 `, port.IntVal))
	count := func() int {
		table, err := os.ReadFile("/proc/net/tcp")
		if err != nil {
			t.Fatal(err)
		}
		return len(waiting.FindAll(table, -1))
	}

	before := count() // The port may have had another owner.
	for range 200 {
		expect(t, patient(v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: port}}), prober.Options{}, true, "")
	}
	if added := count() - before; added > 0 {
		t.Errorf("200 probes left %d sockets in TIME_WAIT", added)
	}
}
