package source

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/podspec"
)

// likeness says whether a pod in the runtime was started from what its manifest now says.
type likeness int

const (
	unknown likeness = iota
	same
	changed
)

// finding is a likeness, and the reason for it in words for the log.
type finding struct {
	likeness likeness
	reason   string
}

// compare weighs the evidence in the order that [Takeover] gives. The pod is one of m,
// which is the origin's content or its saved copy.
func (a *adoption) compare(o *origin, m *manifest, p *staticPod, old *predecessor) (finding, error) {
	switch {
	case old.uid == types.UID(p.hash):
		return finding{same, "its UID is its manifest's hash"}, nil
	case p.setsUID() && old.uid != p.ownUID:
		return finding{changed, "its manifest sets another UID"}, nil
	case a.isOutdated(p, old):
		return finding{changed, "the last agent had begun to replace it"}, nil
	case !p.setsUID() && a.wasInForce(old):
		return finding{changed, "its manifest is not the one that was saved"}, nil
	}
	if field := contradiction(p.pod, o.source, old.started); field != "" {
		return finding{changed, field + " is not as the runtime has it"}, nil
	}
	age := a.fileAge(o, m, p, old)
	if age == untouched {
		return finding{same, "its file is older than the pod"}, nil
	}

	pods, err := a.mirrors()
	isRunning := old.started == nil || old.started.Ready
	if err != nil && a.patient && age == touched && isRunning {
		return finding{}, fmt.Errorf("only the mirror of pod %s can tell whether it has changed: %w", nameOf(p.pod), err)
	}
	mirror := findMirror(pods, nameOf(p.pod), old.uid)
	switch {
	case mirror == nil && age == touched:
		return finding{unknown, "its manifest may have changed, and there is no mirror pod to compare it with"}, nil
	case mirror == nil:
		return finding{same, "its file is older than the pod"}, nil
	case age == touched && !mirrorEquals(p.pod, mirror, old.started):
		return finding{changed, "its manifest differs from its mirror pod"}, nil
	case age == neighboursChanged && !mirrorCovers(p.pod, mirror, old.started):
		return finding{changed, "its manifest has what its mirror pod lacks"}, nil
	case age == neighboursChanged && hasLost(p.pod, mirror, old.started):
		return finding{changed, "its manifest lacks what its mirror pod and the runtime have"}, nil
	default:
		return finding{same, "its manifest agrees with its mirror pod"}, nil
	}
}

// fileAge is what has happened to a manifest since a pod's agent read it.
type fileAge int

const (
	// touched means that it may have changed, or that nobody can say.
	touched fileAge = iota
	// neighboursChanged means that files have come to its directory, or left it. That is
	// nearly always harmless, but one of those may have been the pod's.
	neighboursChanged
	untouched
)

func (a *adoption) fileAge(o *origin, m *manifest, p *staticPod, old *predecessor) fileAge {
	seen := old.seen()
	// A time in the future means that the clock has been set back.
	if o.source != nodekit.SourceFile || seen.IsZero() || seen.After(time.Now()) {
		return touched
	}
	if a.hasRival(p, old) {
		return touched
	}
	// The times are read last, so that they vouch for this very content.
	if content, err := readManifest(o.name); err != nil || !bytes.Equal(content, m.content) {
		return touched
	}
	if since, err := inPlaceSince(o.name); err != nil || since.After(seen) {
		return touched
	}
	if dir, err := os.Stat(filepath.Dir(o.name)); err != nil || changeTime(dir).After(seen) {
		return neighboursChanged
	}
	return untouched
}

// hasRival reports whether another file describes the pod otherwise, and may be the one that runs.
func (a *adoption) hasRival(p *staticPod, old *predecessor) bool {
	var others []*staticPod
	for _, file := range a.strays() {
		others = append(others, file.manifest.pods...)
	}
	for _, o := range a.tracker.files {
		if o.wanted != nil {
			others = append(others, o.wanted.pods...)
		}
	}
	return slices.ContainsFunc(others, func(other *staticPod) bool {
		if nameOf(other.pod) != nameOf(p.pod) || other.hash == p.hash {
			return false
		}
		return contradiction(other.pod, nodekit.SourceFile, old.started) == ""
	})
}

// contradiction names something in which a pod differs from what was started, or returns "".
// The latter proves nothing, because a runtime keeps only a part of the spec.
func contradiction(pod *v1.Pod, source nodekit.PodSource, started *nodekit.StartedPod) string {
	if started == nil {
		return ""
	}
	switch {
	case started.Annotations[nodekit.SourceAnnotation] != string(source):
		return "its source"
	case !hasAll(started.Labels, pod.Labels):
		return "metadata.labels"
	case !hasAll(started.Annotations, pod.Annotations):
		return "metadata.annotations"
	}
	described := 0
	for c := range podspec.All(pod) {
		instance, exists := started.Containers[c.Name]
		if !exists {
			continue
		}
		described++
		if field := containerContradiction(c.Container, instance); field != "" {
			return fmt.Sprintf("spec.%s[%d].%s", c.Kind.Field(), c.Index, field)
		}
	}
	if described < len(started.Containers) {
		return "spec.containers"
	}
	return ""
}

func containerContradiction(c *v1.Container, started nodekit.StartedContainer) string {
	switch process := started.Process; {
	case started.SpecHash != 0 && started.SpecHash != nodekit.ContainerHash(c):
		return "image"
	case process == nil:
		return ""
	case !slices.EqualFunc(c.Command, process.Command, mayExpandTo):
		return "command"
	case !slices.EqualFunc(c.Args, process.Args, mayExpandTo):
		return "args"
	case !hasVariables(process.Env, c.Env):
		return "env"
	default:
		return ""
	}
}

// mayExpandTo is true of any text that may refer to a variable.
func mayExpandTo(text, expanded string) bool {
	return text == expanded || strings.Contains(text, "$(") || strings.Contains(text, "$$")
}

func hasVariables(env map[string]string, wanted []v1.EnvVar) bool {
	last := map[string]v1.EnvVar{}
	for _, variable := range wanted {
		last[variable.Name] = variable
	}
	for name, variable := range last {
		if variable.ValueFrom != nil {
			continue
		}
		if value, isSet := env[name]; !isSet || !mayExpandTo(variable.Value, value) {
			return false
		}
	}
	return true
}

// hasAll compares labels or annotations, but for those that agents set.
func hasAll(all, some map[string]string) bool {
	for key, want := range some {
		if got, has := all[key]; (!has || got != want) && !isAgentsKey(key) {
			return false
		}
	}
	return true
}

func isAgentsKey(key string) bool {
	return strings.HasPrefix(key, "kubernetes.io/config.") || strings.HasPrefix(key, "io.kubernetes.pod.")
}
