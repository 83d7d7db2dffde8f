package image

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	configv1alpha1 "k8s.io/kubelet/config/v1alpha1"

	"github.com/nodekit/nodekit/internal/statefile"
)

// The kubelet's directories, below its root.
const (
	recordsDir = "image_manager/pulled"
	intentsDir = "image_manager/pulling"
)

const (
	recordKind = "ImagePulledRecord"
	intentKind = "ImagePullIntent"

	// writtenVersion is the only one that kubelet 1.34 reads. Later ones read it
	// too, and write betaVersion, which has the same fields.
	writtenVersion = "kubelet.config.k8s.io/v1alpha1"
	betaVersion    = "kubelet.config.k8s.io/v1beta1"
)

// fileName is the name of a record, after its image's ID, or of an intent, after
// the image's name as written. It identifies even a file that can't be read.
type fileName string

const fileNamePrefix = "sha256-"

func fileNameOf(subject string) fileName {
	sum := sha256.Sum256([]byte(subject))
	return fileName(fileNamePrefix + hex.EncodeToString(sum[:]))
}

// recordFiles keeps pull records in a root directory. Without one, it keeps nothing.
// Calls must not overlap.
type recordFiles struct{ rootDir string }

// CheckStart returns why the records of pulls can't be read, if they can't. It changes nothing.
func (m *Manager) CheckStart(context.Context) error {
	f := m.records.files
	if f.rootDir == "" {
		return nil
	}
	_, recordsErr := f.list(recordsDir)
	_, intentsErr := f.list(intentsDir)
	return errors.Join(recordsErr, intentsErr, f.preloadedFile().Check())
}

// readRecords returns a record without pulls for a file that can't be read. To set
// that file aside would make its image pass for preloaded.
func (f recordFiles) readRecords(log logr.Logger) (map[fileName]*pullRecord, error) {
	files, err := f.list(recordsDir)
	records := map[fileName]*pullRecord{}
	for _, file := range files {
		record, err := f.readRecord(file)
		if err != nil {
			log.Error(err, "An image pull record is damaged, so its image must be pulled again", "file", f.path(recordsDir, file))
		}
		records[file] = &record
	}
	return records, err
}

func (f recordFiles) readRecord(file fileName) (pullRecord, error) {
	var saved configv1alpha1.ImagePulledRecord
	if err := decodeFile(f.path(recordsDir, file), recordKind, &saved); err != nil {
		return pullRecord{}, err
	}
	if fileNameOf(saved.ImageRef) != file {
		return pullRecord{}, fmt.Errorf("imageRef: %q belongs in another file", saved.ImageRef)
	}
	record := pullRecord{imageID: saved.ImageRef, updated: saved.LastUpdatedTime.Time}
	for _, key := range slices.Sorted(maps.Keys(saved.CredentialMapping)) {
		n, err := parseName(key)
		if err != nil {
			return pullRecord{}, fmt.Errorf("credentialMapping: %w", err)
		}
		record.pulls = append(record.pulls, recordedPull{name: n, credentials: saved.CredentialMapping[key]})
	}
	return record, nil
}

func (f recordFiles) writeRecord(record pullRecord) error {
	saved := configv1alpha1.ImagePulledRecord{
		TypeMeta:          metav1.TypeMeta{Kind: recordKind, APIVersion: writtenVersion},
		LastUpdatedTime:   metav1.NewTime(record.updated),
		ImageRef:          record.imageID,
		CredentialMapping: map[string]pullCredentials{},
	}
	for _, pull := range record.pulls {
		saved.CredentialMapping[pull.name.untagged] = pull.credentials
	}
	return f.write(recordsDir, fileNameOf(record.imageID), &saved)
}

// readIntents returns the pulls that the last agent did not see the end of.
func (f recordFiles) readIntents(log logr.Logger) (map[fileName]*pullIntent, error) {
	files, err := f.list(intentsDir)
	intents := map[fileName]*pullIntent{}
	for _, file := range files {
		n, err := f.readIntent(file)
		if err != nil {
			log.Error(err, "An image pull intent is damaged, so its image is sought by the file's name", "file", f.path(intentsDir, file))
		}
		intents[file] = &pullIntent{file: file, name: n, interrupted: true}
	}
	return intents, err
}

func (f recordFiles) readIntent(file fileName) (name, error) {
	var saved configv1alpha1.ImagePullIntent
	if err := decodeFile(f.path(intentsDir, file), intentKind, &saved); err != nil {
		return name{}, err
	}
	if fileNameOf(saved.Image) != file {
		return name{}, fmt.Errorf("image: %q belongs in another file", saved.Image)
	}
	return parseName(saved.Image)
}

func (f recordFiles) writeIntent(n name) error {
	return f.write(intentsDir, fileNameOf(n.written), &configv1alpha1.ImagePullIntent{
		TypeMeta: metav1.TypeMeta{Kind: intentKind, APIVersion: writtenVersion},
		Image:    n.written,
	})
}

// preloadedFile has what the kubelet's records have no field for.
func (f recordFiles) preloadedFile() statefile.File[map[string][]string] {
	return statefile.File[map[string][]string]{Path: filepath.Join(f.rootDir, "nodekit", "preloaded-images.json"), Version: 1}
}

func (f recordFiles) readPreloaded(log logr.Logger) (map[string][]string, error) {
	preloaded := map[string][]string{}
	if f.rootDir == "" {
		return preloaded, nil
	}
	saved, err := f.preloadedFile().Load(log)
	maps.Copy(preloaded, saved)
	return preloaded, err
}

func (f recordFiles) writePreloaded(preloaded map[string][]string) error {
	if f.rootDir == "" {
		return nil
	}
	return f.preloadedFile().Save(preloaded)
}

func (f recordFiles) path(dir string, file fileName) string {
	return filepath.Join(f.rootDir, dir, string(file))
}

// list passes over the files of writes that were cut short.
func (f recordFiles) list(dir string) ([]fileName, error) {
	if f.rootDir == "" {
		return nil, nil
	}
	entries, err := os.ReadDir(filepath.Join(f.rootDir, dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var files []fileName
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), fileNamePrefix) && filepath.Ext(entry.Name()) == "" {
			files = append(files, fileName(entry.Name()))
		}
	}
	return files, err
}

func (f recordFiles) remove(dir string, file fileName) error {
	if f.rootDir == "" {
		return nil
	}
	if err := os.Remove(f.path(dir, file)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (f recordFiles) write(dir string, file fileName, object runtime.Object) error {
	if f.rootDir == "" {
		return nil
	}
	data, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return statefile.Write(f.path(dir, file), append(data, '\n'))
}

func decodeFile(path, kind string, into runtime.Object) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return err
	}
	gotVersion, gotKind := into.GetObjectKind().GroupVersionKind().ToAPIVersionAndKind()
	if gotKind != kind {
		return fmt.Errorf("kind: %q is not %s", gotKind, kind)
	}
	if gotVersion != writtenVersion && gotVersion != betaVersion {
		return fmt.Errorf("apiVersion: %q is unknown", gotVersion)
	}
	return nil
}
