package source

import (
	"maps"
	"path/filepath"
	"slices"

	"github.com/go-logr/logr"

	"github.com/nodekit/nodekit/internal/statefile"
)

// savedManifest is the last good content of a file, byte for byte.
type savedManifest struct {
	Path    string `json:"path"`
	Content []byte `json:"content"`
}

func stateFile(rootDir string) statefile.File[[]savedManifest] {
	return statefile.File[[]savedManifest]{Path: filepath.Join(rootDir, "nodekit", "manifests.json"), Version: 1}
}

func loadState(log logr.Logger, rootDir string) ([]savedManifest, error) {
	if rootDir == "" {
		return nil, nil
	}
	return stateFile(rootDir).Load(log)
}

func saveState(rootDir string, byPath map[string]*manifest) error {
	if rootDir == "" {
		return nil
	}
	state := []savedManifest{}
	for _, path := range slices.Sorted(maps.Keys(byPath)) {
		state = append(state, savedManifest{path, byPath[path].content})
	}
	return stateFile(rootDir).Save(state)
}
