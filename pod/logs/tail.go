package logs

import (
	"bytes"
	"errors"
	"fmt"
	"io"
)

// Tail returns the container's output in the last lines of the log file at path,
// from both streams. If that is longer than maxBytes, it returns the end of it.
func Tail(path string, lines, maxBytes int) ([]byte, error) {
	file, size, err := openLog(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	start, err := tailOffset(file, size, int64(lines))
	if err != nil {
		return nil, err
	}
	end := &lastBytes{limit: max(maxBytes, 0)}
	decoder := newDecoder(end, filter{})
	if _, err := io.Copy(decoder, io.NewSectionReader(file, start, size-start)); err != nil {
		return nil, err
	}
	if err := decoder.checkFormat(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return end.kept, nil
}

// tailOffset returns where the last lines start, within the first size bytes of
// file. An unfinished line at the end counts as one.
func tailOffset(file io.ReaderAt, size, lines int64) (int64, error) {
	// Blocks overlap, so that a header is whole in the block where it starts.
	block := make([]byte, blockSize+maxHeader)
	recordEnd, last := size, true
	for end := size; end > 0; end -= blockSize {
		start := max(end-blockSize, 0)
		n, err := file.ReadAt(block[:min(end+maxHeader, size)-start], start)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
		for at := min(int(end-start), n); at >= 0; {
			at = bytes.LastIndexByte(block[:at], '\n')
			if at < 0 && start > 0 {
				break
			}
			if h, valid := parseHeader(block[at+1 : n]); valid > 0 {
				if last || !h.partial {
					if lines--; lines < 0 {
						return recordEnd, nil
					}
				}
				last = false
			}
			recordEnd = start + int64(at) + 1
		}
	}
	return 0, nil
}

// lastBytes keeps the end of what is written to it.
type lastBytes struct {
	limit int
	kept  []byte
}

func (l *lastBytes) Write(p []byte) (int, error) {
	l.kept = append(l.kept, p...)
	l.kept = l.kept[max(len(l.kept)-l.limit, 0):]
	return len(p), nil
}
