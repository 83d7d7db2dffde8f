package offline

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/statefile"
)

const (
	formatVersion = 1
	extension     = ".json"
)

var (
	errDamaged   = errors.New("it is damaged, or was never completed")
	errNoCipher  = errors.New("it is encrypted, and there is no key")
	errWrongKey  = errors.New("it can't be decrypted with this key")
	errNotSealed = errors.New("it is not encrypted, so the key can't vouch for it")
)

// Erase removes all that a cache has saved below an agent's directory. Call it at each start
// without a cache, or Secrets stay on the disk, and a later cache recalls pods that are long gone.
func Erase(rootDir string) error {
	if rootDir == "" {
		return errors.New("offline: a root directory is required")
	}
	return os.RemoveAll(pathBelow(rootDir))
}

func pathBelow(rootDir string) string { return filepath.Join(rootDir, "nodekit", "offline") }

// directory has a file for each pod.
type directory struct {
	path string
	// podsPath holds the pods' own directories, which other parts make and remove.
	podsPath string
	cipher   Cipher // may be nil
}

func newDirectory(rootDir string, cipher Cipher) directory {
	return directory{pathBelow(rootDir), poddir.Parent(rootDir), cipher}
}

// syncPodDirectory returns nil if a pod has its own directory, and a power cut can't undo that.
func (d directory) syncPodDirectory(uid types.UID) error {
	if _, err := os.Stat(filepath.Join(d.podsPath, string(uid))); err != nil {
		return err
	}
	return statefile.SyncDir(d.podsPath)
}

// wasEndedByAnother reports whether the directory that a pod was saved with has gone.
func (d directory) wasEndedByAnother(r *record) bool {
	if !r.HasDirectory {
		return false
	}
	_, err := os.Stat(filepath.Join(d.podsPath, string(r.Pod.UID)))
	return errors.Is(err, fs.ErrNotExist)
}

// envelope has a record in one of two forms. Its checksum tells damage from a wrong key.
type envelope struct {
	SHA256 string          `json:"sha256"`
	Plain  json.RawMessage `json:"plain,omitempty"`
	Sealed []byte          `json:"sealed,omitempty"`
}

func (e *envelope) checksum() string {
	sum := sha256.Sum256(slices.Concat([]byte(e.Plain), e.Sealed))
	return hex.EncodeToString(sum[:])
}

// UnmarshalJSON fails on a bad checksum, so that the file counts as damaged.
func (e *envelope) UnmarshalJSON(data []byte) error {
	type fields envelope
	if err := json.Unmarshal(data, (*fields)(e)); err != nil {
		return err
	}
	if e.SHA256 != e.checksum() {
		return errors.New("its checksum is wrong")
	}
	return nil
}

func (d directory) fileOf(uid types.UID) statefile.File[*envelope] {
	return statefile.File[*envelope]{Path: filepath.Join(d.path, string(uid)+extension), Version: formatVersion}
}

// save replaces a pod's file with an encoded record.
func (d directory) save(uid types.UID, content []byte) (err error) {
	e := &envelope{Plain: content}
	if d.cipher != nil {
		e.Plain = nil
		if e.Sealed, err = d.cipher.Seal(content); err != nil {
			return fmt.Errorf("encrypting %s: %w", d.fileOf(uid).Path, err)
		}
	}
	e.SHA256 = e.checksum()
	return d.fileOf(uid).Save(e)
}

// file is what was found of one pod. All but its UID is zero if that is of no use.
type file struct {
	uid      types.UID
	modified time.Time
	content  []byte
	record   *record
}

// load returns the files, the oldest first. It changes nothing: a damaged file is not set
// aside, because that copy would keep Secrets which its pod no longer has.
func (d directory) load(log logr.Logger) ([]file, error) {
	uids, err := d.list()
	if err != nil {
		return nil, fmt.Errorf("offline recovery: %w", err)
	}
	var files []file
	var keyErr error
	keyFits := false
	for _, uid := range uids {
		f, err := d.read(uid)
		switch path := d.fileOf(uid).Path; {
		case err == nil:
			keyFits = true
			if d.wasEndedByAnother(f.record) {
				log.Info("Ignoring a saved pod whose directory has been removed", "file", path)
				f = file{uid: uid}
			}
		case errors.Is(err, statefile.ErrNewer):
			return nil, fmt.Errorf("offline recovery: %w; remove %s to start afresh", err, d.path)
		case errors.Is(err, errNoCipher):
			return nil, d.explainKey(path, err)
		default:
			log.Error(err, "Ignoring a saved pod until the API server is back", "file", path)
			if errors.Is(err, errWrongKey) {
				keyErr = d.explainKey(path, err)
			}
		}
		files = append(files, f)
	}
	if keyErr != nil && !keyFits {
		return nil, keyErr
	}
	slices.SortStableFunc(files, func(a, b file) int { return a.modified.Compare(b.modified) })
	return files, nil
}

func (d directory) explainKey(path string, err error) error {
	return fmt.Errorf("offline recovery: %s: %w; give the key that it was written with, or remove %s to start afresh", path, err, d.path)
}

// list also names the pods whose file was never completed.
func (d directory) list() ([]types.UID, error) {
	entries, err := os.ReadDir(d.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	uids := sets.New[types.UID]()
	for _, entry := range entries {
		if uid, ours := strings.CutSuffix(statefile.FinalName(entry.Name()), extension); ours {
			uids.Insert(types.UID(uid))
		}
	}
	return sets.List(uids), nil
}

func (d directory) read(uid types.UID) (file, error) {
	useless := file{uid: uid}
	e := d.fileOf(uid).Peek()
	if e == nil {
		return useless, cmp.Or(d.fileOf(uid).Check(), errDamaged)
	}
	content, err := d.open(e)
	if err != nil {
		return useless, err
	}
	var r record
	if err := json.Unmarshal(content, &r); err != nil {
		return useless, err
	}
	if r.Pod == nil || r.Pod.UID != uid {
		return useless, errors.New("it is not the file of the pod that its name says")
	}
	info, err := os.Stat(d.fileOf(uid).Path)
	if err != nil {
		return useless, err
	}
	return file{uid, info.ModTime(), content, &r}, nil
}

func (d directory) open(e *envelope) ([]byte, error) {
	switch isSealed := e.Sealed != nil; {
	case d.cipher == nil && isSealed:
		return nil, errNoCipher
	case d.cipher == nil:
		return e.Plain, nil
	case !isSealed:
		return nil, errNotSealed
	}
	content, err := d.cipher.Open(e.Sealed)
	if err != nil {
		return nil, fmt.Errorf("%w (%w)", errWrongKey, err)
	}
	return content, nil
}
