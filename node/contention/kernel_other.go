//go:build !linux || !(amd64 || arm64)

package contention

import (
	"fmt"
	"runtime"
)

func loadKernel() (kernel, error) {
	return nil, fmt.Errorf("there are no programs for %s/%s", runtime.GOOS, runtime.GOARCH)
}
