//go:build e2e

package parity

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// page is a scrape of one path.
type page map[string]*dto.MetricFamily

// fetch returns an empty page for a path that is not served.
func fetch(ctx context.Context, client *http.Client, url string) (page, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		parser := expfmt.NewTextParser(model.LegacyValidation)
		return parser.TextToMetricFamilies(response.Body)
	case http.StatusNotFound:
		return page{}, nil
	default:
		return nil, fmt.Errorf("%s: %s", url, response.Status)
	}
}

func labelsOf(series *dto.Metric) map[string]string {
	labels := map[string]string{}
	for _, label := range series.GetLabel() {
		labels[label.GetName()] = label.GetValue()
	}
	return labels
}

// valueOf is a histogram's count.
func valueOf(series *dto.Metric) float64 {
	return series.GetGauge().GetValue() + series.GetCounter().GetValue() + float64(series.GetHistogram().GetSampleCount())
}

func describe(family string, labels map[string]string) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, fmt.Sprintf("%s=%q", name, labels[name]))
	}
	return family + "{" + strings.Join(pairs, ",") + "}"
}

// A selector is as in PromQL, name{label="value"}, but with * as a wildcard in the name and the values.
type selector string

var labelMatcher = regexp.MustCompile(`(\w+)="([^"]*)"`)

func (s selector) hasLabels() bool { return strings.Contains(string(s), "{") }

func (s selector) names(family string) bool {
	name, _, _ := strings.Cut(string(s), "{")
	return glob(name, family)
}

func (s selector) selects(family string, labels map[string]string) bool {
	if !s.names(family) {
		return false
	}
	differs := func(matcher []string) bool { return !glob(matcher[2], labels[matcher[1]]) }
	return !slices.ContainsFunc(labelMatcher.FindAllStringSubmatch(string(s), -1), differs)
}

func glob(pattern, text string) bool {
	// To path.Match, a wildcard ends at a slash.
	flat := strings.NewReplacer("/", "|")
	matches, _ := path.Match(flat.Replace(pattern), flat.Replace(text))
	return matches
}

// sum adds up the selected series, and reports whether there is any.
func (p page) sum(s selector) (sum float64, found bool) {
	for name, family := range p {
		if !s.names(name) {
			continue
		}
		for _, series := range family.GetMetric() {
			if s.selects(name, labelsOf(series)) {
				sum += valueOf(series)
				found = true
			}
		}
	}
	return sum, found
}

// A gap is something of the kubelet's that the agent lacks.
type gap struct {
	family, what string
	// labels is nil unless the gap is one series of a family that is otherwise in order.
	labels map[string]string
}

// findGaps compares two pages. Identify gives the labels by which a series is to be found
// among the agent's, or nil if it need not be.
func findGaps(kubelets, agents page, identify func(family string, labels map[string]string) map[string]string) (gaps []gap) {
	for _, name := range slices.Sorted(maps.Keys(kubelets)) {
		want, got := kubelets[name], agents[name]
		if what := compareShapes(want, got); what != "" {
			gaps = append(gaps, gap{family: name, what: name + " " + what})
			continue
		}
		seen := map[string]bool{}
		for _, series := range got.GetMetric() {
			seen[describe(name, identify(name, labelsOf(series)))] = true
		}
		for _, series := range want.GetMetric() {
			labels := identify(name, labelsOf(series))
			if id := describe(name, labels); labels != nil && !seen[id] {
				seen[id] = true
				gaps = append(gaps, gap{name, id + " is missing", labels})
			}
		}
	}
	return gaps
}

// compareShapes says how a family, which may be nil, differs from the kubelet's in more than its series.
func compareShapes(want, got *dto.MetricFamily) string {
	if got == nil {
		return "is missing"
	}
	if got.GetType() != want.GetType() {
		return fmt.Sprintf("is a %s, and the kubelet's a %s", got.GetType(), want.GetType())
	}
	wantFirst, gotFirst := want.GetMetric()[0], got.GetMetric()[0]
	for _, label := range slices.Sorted(maps.Keys(labelsOf(wantFirst))) {
		if _, ok := labelsOf(gotFirst)[label]; !ok {
			return "lacks the label " + label
		}
	}
	if !slices.Equal(boundsOf(gotFirst), boundsOf(wantFirst)) {
		return fmt.Sprintf("has the buckets %v, and the kubelet's %v", boundsOf(gotFirst), boundsOf(wantFirst))
	}
	return ""
}

func boundsOf(series *dto.Metric) (bounds []float64) {
	for _, bucket := range series.GetHistogram().GetBucket() {
		bounds = append(bounds, bucket.GetUpperBound())
	}
	return bounds
}

// excuses reports whether an entry of "Not served" covers a gap. One with labels covers only single series.
func (s selector) excuses(g gap) bool {
	if s.hasLabels() {
		return g.labels != nil && s.selects(g.family, g.labels)
	}
	return s.names(g.family)
}

var (
	tableRow   = regexp.MustCompile(`(?m)^\| (.*?) \|(.*)\|$`)
	backquoted = regexp.MustCompile("`([^`]+)`")
)

// readNotServed returns the first column of the manual's table.
func readNotServed(t *testing.T) (entries []selector) {
	manual, err := os.ReadFile("../../../docs/metrics.md")
	check.Must(t, err)
	_, section, _ := strings.Cut(string(manual), "\n## Not served\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, row := range tableRow.FindAllStringSubmatch(section, -1) {
		if strings.TrimSpace(row[2]) == "" {
			t.Errorf("docs/metrics.md gives no reason for %s", row[1])
		}
		for _, name := range backquoted.FindAllStringSubmatch(row[1], -1) {
			entries = append(entries, selector(name[1]))
		}
	}
	return entries
}
