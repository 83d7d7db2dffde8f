package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
)

const (
	followInterval = 100 * time.Millisecond
	// maxTailBytes is how far back --tail looks.
	maxTailBytes = 1 << 20
)

// ReadLog serves kubectl logs. A container's instances share one log.
func (r *runtime) ReadLog(ctx context.Context, id nodekit.ContainerID, opts *v1.PodLogOptions, w io.Writer) error {
	if opts.Timestamps || opts.SinceTime != nil || opts.SinceSeconds != nil {
		return errors.New("a process's log has no times")
	}
	p := r.find(id)
	if p == nil {
		return fs.ErrNotExist
	}
	file, err := os.Open(p.log)
	if err != nil {
		return err
	}
	defer file.Close()
	if opts.TailLines != nil {
		if err := seekToLastLines(file, *opts.TailLines); err != nil {
			return err
		}
	}
	if _, err := w.Write(nil); err != nil { // This sends the response's header.
		return err
	}
	rest := &io.LimitedReader{R: file, N: ptr.Deref(opts.LimitBytes, math.MaxInt64)}
	for {
		running := p.observe().Phase == nodekit.ContainerRunning
		if _, err := io.Copy(w, rest); err != nil || !opts.Follow || !running || rest.N == 0 {
			return err
		}
		select {
		case <-time.After(followInterval):
		case <-ctx.Done():
			return nil
		}
	}
}

func seekToLastLines(file *os.File, lines int64) error {
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil || lines == 0 {
		return err
	}
	tail := make([]byte, min(size, maxTailBytes))
	start := size - int64(len(tail))
	if _, err := file.ReadAt(tail, start); err != nil {
		return err
	}
	end := len(tail) - 1 // The last line's own newline does not count.
	for ; lines > 0 && end >= 0; lines-- {
		end = bytes.LastIndexByte(tail[:end], '\n')
	}
	_, err = file.Seek(start+int64(end)+1, io.SeekStart)
	return err
}
