package config

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/kubelet/config/v1beta1"
)

// loadFiles returns the main file with the drop-ins laid over it and defaults
// filled in. Either path may be empty. A file that can't be used is reported and
// skipped, so that the others are still checked.
func loadFiles(mainFile, dropInDir string, r *report) *v1beta1.KubeletConfiguration {
	merged, err := loadMainFile(mainFile, r)
	if err != nil {
		r.errs = append(r.errs, err)
		merged = encode(defaultConfiguration())
	}
	dropIns, err := listDropIns(dropInDir, r)
	if err != nil {
		r.errorf("--config-dir", "%w", err)
	}
	for _, path := range dropIns {
		if patched, err := applyFile(merged, path, r); err != nil {
			r.errs = append(r.errs, err)
		} else {
			merged = patched
		}
	}

	k := new(v1beta1.KubeletConfiguration)
	if err := json.Unmarshal(merged, k); err != nil {
		r.errs = append(r.errs, fmt.Errorf("decode merged configuration: %w", err))
	}
	setDefaults(k)
	if source := r.origins["mergeDefaultEvictionSettings"]; *k.MergeDefaultEvictionSettings && source != mainFile {
		r.warnf("%s: mergeDefaultEvictionSettings counts only in the file of --config", source)
	}
	return k
}

// loadMainFile returns the main file with its defaults filled in already. That
// way a drop-in changes only what it names: its one eviction threshold joins the
// default ones, and no default that depends on another field moves.
func loadMainFile(path string, r *report) (json.RawMessage, error) {
	if path == "" {
		// Only a main file brings thresholds for a drop-in's to join. k3s relies on that.
		k := defaultConfiguration()
		k.EvictionHard = nil
		return encode(k), nil
	}
	doc, err := applyFile([]byte("{}"), path, r)
	if err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	k := new(v1beta1.KubeletConfiguration)
	if err := json.Unmarshal(doc, k); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	setDefaults(k)
	mergeDefaultThresholds(k)
	resolvePaths(k, dir)
	// Encoding k drops an empty list or map, which means "none" and not "the
	// default", so the file itself stays underneath.
	return jsonpatch.MergePatch(doc, encode(k))
}

func applyFile(base json.RawMessage, path string, r *report) (json.RawMessage, error) {
	doc, err := readDocument(path, r)
	if err != nil {
		return nil, err
	}
	patched, err := jsonpatch.MergePatch(base, doc)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return patched, nil
}

// resolvePaths makes k's relative paths start from dir.
func resolvePaths(k *v1beta1.KubeletConfiguration, dir string) {
	for _, path := range []*string{
		&k.StaticPodPath, &k.PodLogsDir, k.ResolverConfig,
		&k.TLSCertFile, &k.TLSPrivateKeyFile, &k.Authentication.X509.ClientCAFile,
	} {
		if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(dir, *path)
		}
	}
}

// listDropIns returns the *.conf files in and below dir, in lexical order.
func listDropIns(dir string, r *report) ([]string, error) {
	if dir == "" {
		return nil, nil
	}
	var paths []string
	// The final separator lets dir be a symbolic link.
	err := filepath.WalkDir(dir+string(os.PathSeparator), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		switch filepath.Ext(path) {
		case ".conf":
			paths = append(paths, path)
		case ".yaml", ".yml", ".json":
			r.warnf("%s: is not read, because a drop-in's name must end in .conf", path)
		}
		return nil
	})
	return paths, err
}
