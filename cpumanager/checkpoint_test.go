package cpumanager

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/nodekit/nodekit/internal/statefile"
)

// Kubelet 1.34.3 wrote the sample.
func TestKubeletsFileIsReadAndWrittenAlike(t *testing.T) {
	sample := must(os.ReadFile("testdata/cpu_manager_state"))
	c := must(decodeCheckpoint(sample))
	if c.policy != "static" || c.shared.String() != "0" || len(c.pods) != 1 || c.pods["5f18859c-348e-4ac7-bb30-c57926b76953"]["main"].String() != "1" {
		t.Errorf("read %v", c)
	}
	if written := c.encode(); !bytes.Equal(written, sample) {
		t.Errorf("wrote %s\nwant  %s", written, sample)
	}
}

func TestChecksumWithoutEntries(t *testing.T) {
	for want, c := range map[string]checkpoint{
		`{"policyName":"none","defaultCpuSet":"","checksum":1353318690}`:       {policy: "none"},
		`{"policyName":"static","defaultCpuSet":"0-63","checksum":1058907510}`: {policy: "static", shared: set("0-63")},
	} {
		if got := c.encode(); string(got) != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestBadCheckpoint(t *testing.T) {
	newer := statefile.ErrNewer.Error()
	for content, want := range map[string]string{
		`{"policyName":"static","checksum":1}`:                          "checksum is 1",
		`{"defaultCpuSet":"0"}`:                                         "policyName is missing",
		`{"policyName":"static","defaultCpuSet":"0-9999999999"}`:        "defaultCpuSet",
		`{"policyName":"static","entries":{"p":{"c":"x"}}}`:             `entries["p"]["c"]`,
		`{"policyName":"static","entries":{"version 1":"0"}}`:           "entries",
		`{"policyName":"static","podEntries":{"p":{}},"checksum":1234}`: newer,
		`{"policyName":"static","data":"{\"podEntries\":{\"p\":{}}}"}`:  newer,
		`{"policyName":"static","data":{}}`:                             newer,
		`{"data":"{}"}`:                                                 newer,
	} {
		_, err := decodeCheckpoint([]byte(content))
		if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, statefile.ErrNewer) != (want == newer) {
			t.Errorf("%s: got %v, want %s", content, err, want)
		}
	}
}

// FuzzCheckpoint requires that whatever is accepted is written in a form that reads the same.
func FuzzCheckpoint(f *testing.F) {
	f.Add(must(os.ReadFile("testdata/cpu_manager_state")))
	f.Add([]byte(`{"policyName":"x","defaultCpuSet":"3,1-2","entries":{"a":null,"b":{"":"4","\u0000":""}}}`))
	f.Add([]byte(`{"policyName":"none","entries":null}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		c, err := decodeCheckpoint(data)
		if err != nil {
			return
		}
		if again, err := decodeCheckpoint(c.encode()); err != nil || !bytes.Equal(again.encode(), c.encode()) {
			t.Errorf("%s was read as %s, %v", c.encode(), again.encode(), err)
		}
	})
}
