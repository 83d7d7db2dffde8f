package source

import (
	"context"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
)

// Preview is what a [Source] would make of the files and the URL if it started now.
type Preview struct {
	// Pods are the static pods, with the UIDs that they would have.
	Pods []*v1.Pod
	// Refused has an error for each manifest that would be refused, in whole or in part,
	// or about which the [Takeover] has no answer.
	Refused []error
	// FilesUnknown means that the directory can't be listed, so that files' pods would stay as they are.
	FilesUnknown bool
	// Replaced says, by their UIDs, why pods in the runtime would give way to others of their names.
	Replaced map[types.UID]string
}

// Preview has no effect, and needs no call of [Source.Run]. It waits for the URL and for the
// API server for ten seconds each, or until ctx ends.
func (s *Source) Preview(ctx context.Context) Preview {
	var preview Preview
	t := newTracker(s.nodeName, s.url)
	if s.opts.RootDir != "" {
		t.restoreAll(logr.Discard(), stateFile(s.opts.RootDir).Peek(), s.opts.ManifestPath != "")
	}
	if s.opts.ManifestPath != "" {
		paths, err := listFiles(s.opts.ManifestPath, t.isManifest)
		if err != nil {
			preview.Refused, preview.FilesUnknown = append(preview.Refused, err), true
		} else {
			t.settleAtOnce(paths, readManifest)
		}
	}
	if s.url != nil {
		content, err := s.url.fetch(ctx)
		t.settleNow(t.url, content, err)
		resolve(t.all())
	}
	if s.opts.Takeover != nil {
		a := newAdoption(ctx, logr.Discard(), t, s.opts)
		for _, source := range []nodekit.PodSource{nodekit.SourceFile, nodekit.SourceHTTP} {
			if err := a.run(ctx, source, func(*staticPod) bool { return false }); err != nil {
				preview.Refused = append(preview.Refused, err)
			}
		}
		preview.Replaced = a.replaced
	}
	for _, o := range t.all() {
		for _, p := range o.granted {
			preview.Pods = append(preview.Pods, p.pod)
		}
		if err := o.problem(); err != nil {
			preview.Refused = append(preview.Refused, err)
		}
	}
	return preview
}

// ReadManifests returns the Pods and Refused of a [Source.Preview] whose context never ends.
func (s *Source) ReadManifests() (pods []*v1.Pod, refused []error) {
	preview := s.Preview(context.Background())
	return preview.Pods, preview.Refused
}
