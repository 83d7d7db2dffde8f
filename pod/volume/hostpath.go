package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/exactmode"
)

// hostPathTypes says what each type demands.
var hostPathTypes = map[v1.HostPathType]struct {
	mode fs.FileMode
	noun string
}{
	v1.HostPathDirectoryOrCreate: {fs.ModeDir, "directory"},
	v1.HostPathDirectory:         {fs.ModeDir, "directory"},
	v1.HostPathFileOrCreate:      {0, "file"},
	v1.HostPathFile:              {0, "file"},
	v1.HostPathSocket:            {fs.ModeSocket, "socket file"},
	v1.HostPathCharDev:           {fs.ModeDevice | fs.ModeCharDevice, "character device"},
	v1.HostPathBlockDev:          {fs.ModeDevice, "block device"},
}

func setUpHostPath(source *v1.HostPathVolumeSource) (Source, error) {
	if source.Path == "" || hasBackstep(source.Path) {
		return Source{}, fmt.Errorf("hostPath.path %q must not be empty or contain '..'", source.Path)
	}
	return Source{Path: source.Path}, checkHostPath(source.Path, ptr.Deref(source.Type, v1.HostPathUnset))
}

func checkHostPath(path string, kind v1.HostPathType) error {
	if kind == v1.HostPathUnset {
		return nil
	}
	want, ok := hostPathTypes[kind]
	if !ok {
		return fmt.Errorf("hostPath.type %q is not supported", kind)
	}
	info, err := os.Stat(path)
	missing := errors.Is(err, fs.ErrNotExist)
	switch {
	case missing && kind == v1.HostPathDirectoryOrCreate:
		return exactmode.MkdirAll(path, 0o755)
	case missing && kind == v1.HostPathFileOrCreate:
		return exactmode.Touch(path, 0o644)
	case missing, err == nil && info.Mode().Type() != want.mode:
		return fmt.Errorf("hostPath type check failed: %s is not a %s", path, want.noun)
	default:
		return err
	}
}

func hasBackstep(path string) bool { return slices.Contains(strings.Split(path, "/"), "..") }
