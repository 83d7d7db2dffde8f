package criruntime

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/exactmode"
	"github.com/nodekit/nodekit/pod/logs"
)

// The kubelet's limits on a termination message: from the file, and from the log.
const (
	maxMessageBytes  = 4096
	maxFallbackBytes = 2048
	maxFallbackLines = 80
)

// makeMessageFile makes an empty file that a container can write as any user.
func makeMessageFile(path string) error {
	if err := exactmode.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	return os.Chmod(path, 0o666)
}

// terminationMessage is the runtime's message about an exit, and then the container's own.
func terminationMessage(status *runtimeapi.ContainerStatus) string {
	var own []byte
	// The last mount at that path is the one on top. Its source is wherever the
	// agent that made the container put it.
	for _, mount := range slices.Backward(status.Mounts) {
		if path := status.Annotations[messagePathAnnotation]; path != "" && mount.ContainerPath == path {
			own = readEnd(mount.HostPath, maxMessageBytes)
			break
		}
	}
	policy := v1.TerminationMessagePolicy(status.Annotations[messagePolicyAnnotation])
	if len(own) == 0 && status.ExitCode != 0 && policy == v1.TerminationMessageFallbackToLogsOnError {
		own, _ = logs.Tail(status.LogPath, maxFallbackLines, maxFallbackBytes) // The exit matters more than its message.
	}
	if status.Message != "" && len(own) > 0 {
		return status.Message + ": " + string(own)
	}
	return status.Message + string(own)
}

// readEnd returns the last bytes of a regular file, or nothing if it can't be read.
func readEnd(path string, limit int64) []byte {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	end, _ := io.ReadAll(io.NewSectionReader(file, max(info.Size()-limit, 0), limit))
	return end
}
