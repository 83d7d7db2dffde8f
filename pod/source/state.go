package source

import (
	"bytes"
	"cmp"
	"path/filepath"
	"slices"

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
}

func (s savedManifest) source() nodekit.PodSource { return cmp.Or(s.Source, nodekit.SourceFile) }

func (s savedManifest) equal(other savedManifest) bool {
	return s.Source == other.Source && s.Path == other.Path &&
		bytes.Equal(s.Content, other.Content) && slices.Equal(s.Withheld, other.Withheld)
}

func stateFile(rootDir string) statefile.File[[]savedManifest] {
	return statefile.File[[]savedManifest]{Path: filepath.Join(rootDir, "nodekit", "manifests.json"), Version: 1}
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
		for _, p := range o.withheld() {
			saved.Withheld = append(saved.Withheld, nameOf(p.pod).String())
		}
		state = append(state, saved)
	}
	return state
}

// restore puts in force what an earlier agent had in force.
func (t *tracker) restore(saved savedManifest) error {
	m, err := t.parse(saved.Content, saved.source())
	if err != nil {
		return err
	}
	o := t.url
	if saved.source() == nodekit.SourceFile {
		o = t.file(saved.Path)
	}
	o.seen, o.settled = fingerprintOf(saved.Content, nil), true
	o.wanted, o.inForce = m, m
	o.granted = slices.DeleteFunc(slices.Clone(m.pods), func(p *staticPod) bool {
		return slices.Contains(saved.Withheld, nameOf(p.pod).String())
	})
	return nil
}
