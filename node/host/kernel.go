package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
)

// A sysctl is a file below /proc/sys, and its content.
type sysctl struct{ name, value string }

// wantedSysctls belong to no namespace. The test bed must cover any that is added here
// with a file of its own, or tests would change the machine that they run on.
var wantedSysctls = []sysctl{
	{"vm/overcommit_memory", "1"},
	{"vm/panic_on_oom", "0"},
	{"kernel/panic", "10"},
	{"kernel/panic_on_oops", "1"},
	{"kernel/keys/root_maxkeys", "1000000"},
	{"kernel/keys/root_maxbytes", "25000000"},
}

// kernelSettings gives the kernel the wantedSysctls.
type kernelSettings struct {
	procDir string
	protect bool
	write   func(path, content string) error
}

// check returns an error for each setting that differs and can't or mustn't be changed.
func (k kernelSettings) check() error {
	return k.forEachDiffering(func(want sysctl) error {
		if k.inUserNamespace() {
			return nil
		}
		return unix.Access(k.path(want), unix.W_OK)
	})
}

func (k kernelSettings) apply(log logr.Logger) error {
	return k.forEachDiffering(func(want sysctl) error {
		err := k.write(k.path(want), want.value+"\n")
		if err == nil {
			log.V(2).Info("Changed a kernel setting", "name", want.name, "value", want.value)
			return nil
		}
		if k.inUserNamespace() {
			log.Info("Leaving a kernel setting to the host outside this user namespace", "name", want.name, "wanted", want.value)
			return nil
		}
		return err
	})
}

// forEachDiffering calls change for each setting that lacks its value, unless they are protected.
func (k kernelSettings) forEachDiffering(change func(want sysctl) error) error {
	var errs []error
	for _, want := range wantedSysctls {
		content, err := os.ReadFile(k.path(want))
		have := strings.TrimSpace(string(content))
		switch {
		case errors.Is(err, fs.ErrNotExist):
			// The kernel was built without the feature.
		case err != nil:
			errs = append(errs, err)
		case have == want.value:
		case k.protect:
			// The words are the kubelet's, which people search for.
			errs = append(errs, fmt.Errorf("invalid kernel flag: %s, expected value: %s, actual value: %s; protectKernelDefaults forbids changing it",
				want.name, want.value, have))
		default:
			if err := change(want); err != nil {
				errs = append(errs, fmt.Errorf("changing the kernel setting %s from %s to %s: %w", want.name, have, want.value, err))
			}
		}
	}
	return errors.Join(errs...)
}

func (k kernelSettings) path(setting sysctl) string {
	return filepath.Join(k.procDir, "sys", setting.name)
}

// overwrite replaces the content of a file that exists.
func overwrite(path, content string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	return errors.Join(err, file.Close())
}

// inUserNamespace reports whether this is a rootless node, which may change no kernel
// setting. Only the first user namespace maps every ID to itself.
func (k kernelSettings) inUserNamespace() bool {
	idMap, err := os.ReadFile(filepath.Join(k.procDir, "self", "uid_map"))
	if err != nil {
		return false // The kernel has no user namespaces.
	}
	return !slices.Equal(strings.Fields(string(idMap)), []string{"0", "0", "4294967295"})
}
