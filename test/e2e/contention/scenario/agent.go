//go:build e2e

package scenario

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/nodekit/nodekit/test/testbed"
)

type node struct {
	*testbed.Node
	client *http.Client
}

// series are a container's metrics, by their name without its prefix and then their
// cause, kind or offender, as in "preemptions_total quota". A histogram gives its sum.
type series map[string]float64

func (s series) minus(earlier series) series {
	growth := series{}
	for key, value := range s {
		growth[key] = value - earlier[key]
	}
	return growth
}

var errNoSeries = errors.New("the container has no metrics")

func (n node) scrape(ctx context.Context, pod, container string) (series, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, n.URL()+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	response, err := n.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		return nil, errors.Join(errors.New(response.Status), err)
	}
	found := series{}
	for name, family := range families {
		name, ok := strings.CutPrefix(name, "nodekit_container_")
		for _, metric := range family.Metric {
			labels := map[string]string{}
			for _, label := range metric.Label {
				labels[label.GetName()] = label.GetValue()
			}
			if ok && labels["pod"] == pod && labels["container"] == container && labels["namespace"] != "" {
				key := strings.TrimSpace(name + " " + labels["cause"] + labels["kind"] + labels["offender_pod"])
				found[key] = metric.GetCounter().GetValue() + metric.GetHistogram().GetSampleSum()
			}
		}
	}
	if len(found) == 0 {
		return nil, errNoSeries
	}
	return found, nil
}

// waitForgotten waits until neither the metrics nor the kernel's tables tell of a pod.
func (n node) waitForgotten(t *testing.T) {
	t.Helper()
	testbed.Eventually(t, "the pods to be forgotten", func(ctx context.Context) error {
		if got, err := n.scrape(ctx, "hog", "main"); !errors.Is(err, errNoSeries) {
			return errors.Join(fmt.Errorf("the hog's metrics are %v", got), err)
		}
		tables := 0
		for _, id := range Descriptors(t, n.AgentPID(), "map_id") {
			table, err := ebpf.NewMapFromID(ebpf.MapID(id))
			if err != nil {
				return err
			}
			defer table.Close()
			if table.Type() == ebpf.Array { // It has an entry for each CPU.
				continue
			}
			tables++
			if key, err := table.NextKeyBytes(nil); key != nil || err != nil {
				return errors.Join(fmt.Errorf("%v has the key %x", table, key), err)
			}
		}
		if tables == 0 {
			t.Fatal("the agent has no tables")
		}
		return nil
	})
}

// Descriptors returns a numeric field of fdinfo, for each of a process's descriptors that has it.
func Descriptors(t testing.TB, pid int, field string) (values []uint64) {
	t.Helper()
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", pid))
	for _, file := range files {
		info, _ := os.ReadFile(file) // It may have been closed since.
		for line := range strings.Lines(string(info)) {
			if text, ok := strings.CutPrefix(line, field+":"); ok {
				value, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
				if err != nil {
					t.Fatalf("%s: %v", file, err)
				}
				values = append(values, value)
			}
		}
	}
	return values
}
