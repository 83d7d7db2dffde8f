package logs

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
)

// Tail returns the container's output in the last lines of the log whose live file is at
// path, from both streams. If that is longer than maxBytes, it returns the end of it.
func Tail(path string, lines, maxBytes int) ([]byte, error) {
	ctx := context.Background()
	end := &lastBytes{limit: max(maxBytes, 0)}
	log, err := openCursor(path, newDecoder(end, filter{}))
	if err != nil {
		return nil, err
	}
	defer log.close()
	if err := log.seekTail(ctx, int64(lines)); err != nil {
		return nil, err
	}
	if err := log.copyKnown(ctx); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return end.kept, nil
}

// findTail returns the file and the offset at which the last lines start. An unfinished
// line at the end counts as one.
func findTail(ctx context.Context, files logFiles, lines int64) (index int, offset int64, err error) {
	search := tailSearch{lines: lines, atLineEnd: true}
	for i, file := range slices.Backward(files) {
		if err := ctx.Err(); err != nil {
			return 0, 0, err
		}
		var found bool
		if file.compressed {
			offset, found = search.inArchive(file)
		} else {
			offset, found, err = search.inPlain(file, file.info.Size())
		}
		if found || err != nil {
			return i, offset, err
		}
	}
	return 0, 0, nil
}

// A tailSearch goes back through a log's files, to the end of the last line before the tail.
type tailSearch struct {
	// lines is how many ends of lines are still to be passed.
	lines int64
	// atLineEnd means that the next record it meets ends a line, even if that is partial:
	// the log ends after it, or breaks off.
	atLineEnd bool
}

// inPlain reads the first size bytes of a file backwards.
func (s *tailSearch) inPlain(file io.ReaderAt, size int64) (offset int64, found bool, err error) {
	// Blocks overlap, so that a header is whole in the block where it starts.
	block := make([]byte, blockSize+maxHeader)
	recordEnd := size
	for end := size; end > 0; end -= blockSize {
		start := max(end-blockSize, 0)
		n, err := file.ReadAt(block[:min(end+maxHeader, size)-start], start)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, false, err
		}
		if end == size && !bytes.HasSuffix(block[:n], []byte("\n")) {
			s.atLineEnd = true
		}
		for at := min(int(end-start), n); at >= 0; {
			at = bytes.LastIndexByte(block[:at], '\n')
			if at < 0 && start > 0 {
				break
			}
			if h, valid := parseHeader(block[at+1 : n]); valid > 0 && s.stopsAt(h) {
				return recordEnd, true, nil
			}
			recordEnd = start + int64(at) + 1
		}
	}
	return 0, false, nil
}

// stopsAt passes a record, and reports whether the tail starts after it.
func (s *tailSearch) stopsAt(h header) bool {
	if s.atLineEnd || !h.partial {
		s.lines--
	}
	s.atLineEnd = false
	return s.lines < 0
}

// inArchive reads twice, because an archive can't be read backwards, and remembering
// where its lines are would take memory.
func (s *tailSearch) inArchive(file *logFile) (offset int64, found bool) {
	whole := scanLines(file.records(0), math.MaxInt64)
	if whole.brokeOff {
		s.atLineEnd = true
	}
	if !whole.hasRecords {
		return 0, false
	}
	ends := whole.lineEnds
	if s.atLineEnd && whole.inLine {
		ends++
	}
	s.atLineEnd = false
	if ends <= s.lines {
		s.lines -= ends
		return 0, false
	}
	return scanLines(file.records(0), ends-s.lines).size, true
}

// A lineScan describes the records that have been read.
type lineScan struct {
	size, lineEnds int64
	hasRecords     bool
	// inLine means that the last valid record is partial.
	inLine bool
	// brokeOff means that they end within a record, or at an error.
	brokeOff bool
}

// scanLines reads records until it has passed limit ends of lines.
func scanLines(records io.Reader, limit int64) (scan lineScan) {
	reader := bufio.NewReaderSize(records, blockSize)
	for scan.lineEnds < limit {
		piece, err := reader.ReadSlice('\n')
		if len(piece) == 0 && errors.Is(err, io.EOF) {
			break
		}
		if h, valid := parseHeader(piece); valid > 0 {
			scan.hasRecords = true
			scan.inLine = h.partial
			if !h.partial {
				scan.lineEnds++
			}
		}
		scan.size += int64(len(piece))
		for errors.Is(err, bufio.ErrBufferFull) {
			piece, err = reader.ReadSlice('\n')
			scan.size += int64(len(piece))
		}
		if err != nil {
			scan.brokeOff = true
			break
		}
	}
	return scan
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
