package isolate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// maskedFiles maps host files to what the bed sees in their place.
var maskedFiles = map[string]string{
	// Nothing listens there, so lookups fail at once.
	"/etc/resolv.conf": "nameserver 127.0.0.1\n",

	// A kubelet writes these values, for the whole host, unless it finds them.
	"/proc/sys/vm/overcommit_memory":      "1\n",
	"/proc/sys/vm/panic_on_oom":           "0\n",
	"/proc/sys/kernel/panic":              "10\n",
	"/proc/sys/kernel/panic_on_oops":      "1\n",
	"/proc/sys/kernel/keys/root_maxkeys":  "1000000\n",
	"/proc/sys/kernel/keys/root_maxbytes": "25000000\n",
}

// mountPrivate hides the places where runtimes and agents write whatever they are told.
func mountPrivate() error {
	if err := mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE); err != nil {
		return err
	}
	// With systemd-resolved, this is a link into /run.
	resolvConf, _ := filepath.EvalSymlinks("/etc/resolv.conf")
	for _, dir := range []string{"/run", "/var/lib", "/var/log"} {
		if err := mount("tmpfs", dir, "tmpfs", 0); err != nil {
			return err
		}
	}
	if _, err := os.Stat(resolvConf); resolvConf != "" && errors.Is(err, fs.ErrNotExist) {
		if err := writeFile(resolvConf, ""); err != nil {
			return err
		}
	}
	// A user namespace may mount proc only while some proc is wholly visible; /proc will not be.
	for _, dir := range []string{"/proc", "/run/testbed/proc"} {
		if err := errors.Join(os.MkdirAll(dir, 0o755), mount("proc", dir, "proc", 0)); err != nil {
			return err
		}
	}
	for path, content := range maskedFiles {
		mask := filepath.Join("/run/testbed/masks", path)
		if err := writeFile(mask, content); err != nil {
			return err
		}
		if err := mount(mask, path, "", syscall.MS_BIND); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	// Mount propagation to and from pods needs shared mounts. They have no peers on the host now.
	return mount("", "/", "", syscall.MS_REC|syscall.MS_SHARED)
}

func mount(source, target, fsType string, flags uintptr) error {
	if err := syscall.Mount(source, target, fsType, flags, ""); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	return nil
}

func writeFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}
