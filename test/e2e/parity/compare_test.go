//go:build e2e

package parity

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/test/podgen"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// A difference is one fact on which the agents disagree.
type difference struct{ key, kubelets, agents string }

func (d difference) String() string { return fmt.Sprintf("%s: %q -> %q", d.key, d.kubelets, d.agents) }

// onlyAddsDetail reports whether a message is the kubelet's, with more in brackets.
func (d difference) onlyAddsDetail() bool {
	return strings.HasSuffix(d.key, ".message") && d.kubelets != "" && strings.HasPrefix(d.agents, d.kubelets+" (")
}

// intended maps a pattern to words of docs/compatibility.md that describe it. It is matched
// against a plot's name and a difference, as that is printed.
var intended = map[string]string{
	`: events\.FailedToRetrieveImagePullSecret: "" ->`:                                                   "A pull Secret that holds no Docker config",
	`^is debugged: .*/(token|roots): "\S+ 0:`:                                                            "An ephemeral container that runs as another user",
	`^is deleted before it starts: .*Ready\]\.reason: "ContainersNotReady" -> "PodFailed"`:               "even one that was deleted before it started",
	`\.files\[/etc/colour\]\.(type|size): `:                                                              "A `subPath` of such a volume is a copy",
	`^is refused: status\.(conditions|hostIP|podIP).*: "" ->`:                                            "A refused pod's status has its conditions and addresses",
	`^is refused: (events\.(OutOfcpu|UnexpectedAdmissionError)|status\.(reason|message): ".*Unexpected)`: "not `UnexpectedAdmissionError`",
	`\.cri\.annotations\.nodekit\.image: "" ->`:                                                          "the annotation `nodekit.image`",
	`: sandbox\.cri\.linux\.resources\.hugepage_limits.*: "" ->`:                                         "A sandbox's resources include its huge pages",
	`\.security_context\.apparmor_profile: .* -> ""$`:                                                    "only in CRI's current field",
	`\.image_sub_path: .* -> ""$`:                                                                        "`image_sub_path` only for an image volume",
}

func differingKeys(a, b facts) (keys []string) {
	for _, key := range sets.List(sets.KeySet(a).Union(sets.KeySet(b))) {
		if a[key] != b[key] {
			keys = append(keys, key)
		}
	}
	return keys
}

var label = regexp.MustCompile(`\[[^]]*\]`)

// compare reports each kind of difference once, with its first case.
func compare(t *testing.T, cases []*podgen.Case, kubelets, agents []facts) {
	manual, err := os.ReadFile("../../../docs/compatibility.md")
	check.Must(t, err)
	var patterns []*regexp.Regexp
	for pattern, words := range intended {
		patterns = append(patterns, regexp.MustCompile(pattern))
		if !strings.Contains(strings.Join(strings.Fields(string(manual)), " "), words) {
			t.Errorf("docs/compatibility.md does not say %q", words)
		}
	}

	var compared, excused int
	examples, pods := map[string]string{}, map[string][]string{}
	for i, c := range cases {
		compared += len(kubelets[i])
		for _, key := range differingKeys(kubelets[i], agents[i]) {
			d := difference{key, kubelets[i][key], agents[i][key]}
			if d.onlyAddsDetail() || slices.ContainsFunc(patterns, func(p *regexp.Regexp) bool { return p.MatchString(c.Name + ": " + d.String()) }) {
				excused++
				continue
			}
			kind := label.ReplaceAllString(key, "[]")
			if examples[kind] == "" {
				examples[kind] = fmt.Sprintf("%s\n\tin %s, which %s, with %q", d, c.Pod.Name, c.Name, c.Traits)
			}
			pods[kind] = slices.Compact(append(pods[kind], c.Pod.Name))
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(examples)) {
		t.Errorf("%d pods differ as in %s", len(pods[kind]), examples[kind])
	}
	t.Logf("%d pods, %d facts; %d differ on purpose", len(cases), compared, excused)
}
