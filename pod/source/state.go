package source

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/statefile"
)

// savedManifest is the last good content of a file or of the URL, byte for byte.
type savedManifest struct {
	// Source is empty for a file, and Path for the URL, which may hold secrets.
	Source  nodekit.PodSource `json:"source,omitempty"`
	Path    string            `json:"path,omitempty"`
	Content []byte            `json:"content"`
	// Withheld has the namespace/name of each of its pods that another origin had first.
	Withheld []string `json:"withheld,omitempty"`
	// Adopted has, by namespace/name, the UIDs that its pods got from another agent.
	Adopted map[string]types.UID `json:"adopted,omitempty"`
	// Outdated is [tracker.outdated] for its pods, by namespace/name.
	Outdated map[string]string `json:"outdated,omitempty"`
	// Stray and Lenient mean that the file's name, or its content, is accepted only
	// because a kubelet ran its pod.
	Stray   bool `json:"stray,omitempty"`
	Lenient bool `json:"lenient,omitempty"`
}

func (s savedManifest) source() nodekit.PodSource { return cmp.Or(s.Source, nodekit.SourceFile) }

func (s savedManifest) equal(other savedManifest) bool { return reflect.DeepEqual(s, other) }

func stateFile(rootDir string) statefile.File[[]savedManifest] {
	return statefile.File[[]savedManifest]{Path: filepath.Join(rootDir, "nodekit", "manifests.json"), Version: 1}
}

// lastSaved returns when an agent last wrote the state file, or the zero time.
func lastSaved(rootDir string) time.Time {
	if rootDir == "" {
		return time.Time{}
	}
	info, err := os.Stat(stateFile(rootDir).Path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// CheckStart returns the error that its state file would cause in [Source.Run]. It changes nothing.
func (s *Source) CheckStart(context.Context) error {
	if s.opts.RootDir == "" {
		return nil
	}
	return stateFile(s.opts.RootDir).Check()
}

// state returns what the next agent needs in order to put the same pods in force.
func (t *tracker) state() []savedManifest {
	state := []savedManifest{}
	for _, o := range t.all() {
		var saved savedManifest
		switch {
		case o == t.url && o.inForce != nil:
			saved.Source = o.source // That the URL has no pods is worth knowing too.
		case len(o.granted) > 0:
			saved.Path = o.name
		default:
			continue
		}
		saved.Content = o.inForce.content
		saved.Adopted = byName(o.inForce, (*staticPod).adoptedUID)
		saved.Outdated = byName(o.inForce, func(p *staticPod) string { return t.outdated[p.hash] })
		saved.Stray, saved.Lenient = o.stray, o.inForce.lenient
		for _, p := range o.withheld() {
			saved.Withheld = append(saved.Withheld, nameOf(p.pod).String())
		}
		state = append(state, saved)
	}
	return state
}

// byName returns the pods' values that are not empty, by namespace/name, or nil if there are none.
func byName[T ~string](m *manifest, valueOf func(*staticPod) T) map[string]T {
	values := map[string]T{}
	for _, p := range m.pods {
		if value := valueOf(p); value != "" {
			values[nameOf(p.pod).String()] = value
		}
	}
	if len(values) == 0 {
		return nil
	}
	return values
}

// restoreAll puts in force what an earlier agent had in force, of the sources that are in use.
func (t *tracker) restoreAll(log logr.Logger, state []savedManifest, hasFiles bool) {
	inUse := map[nodekit.PodSource]bool{nodekit.SourceFile: hasFiles, nodekit.SourceHTTP: t.url != nil}
	for _, saved := range state {
		if !inUse[saved.source()] {
			continue
		}
		if err := t.restore(saved); err != nil {
			log.Error(err, "Dropping the saved copy of a manifest", "source", saved.source(), "file", saved.Path)
		}
	}
}

func (t *tracker) restore(saved savedManifest) error {
	if saved.Lenient {
		if m := parseLeniently(saved.Content, t.nodeName, saved.source()); m != nil {
			t.tolerate(m)
		}
	}
	m, err := t.parse(saved.Content, saved.source())
	if err != nil {
		return err
	}
	o := t.url
	if saved.source() == nodekit.SourceFile {
		o = t.file(saved.Path)
	}
	o.stray = saved.Stray
	o.seen, o.settled = fingerprintOf(saved.Content, nil), true
	o.wanted, o.inForce = m, m
	o.granted = slices.DeleteFunc(slices.Clone(m.pods), func(p *staticPod) bool {
		return slices.Contains(saved.Withheld, nameOf(p.pod).String())
	})
	for _, p := range o.granted {
		name := nameOf(p.pod).String()
		if uid := saved.Adopted[name]; adoptableUID.MatchString(string(uid)) {
			t.adopt(p.hash, uid)
		}
		t.outdated[p.hash] = saved.Outdated[name]
		t.earlier[p.pod.UID] = p.hash
	}
	return nil
}
