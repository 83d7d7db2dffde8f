package logs

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// maxHeader bounds what precedes a record's output. Real ones take 45 bytes.
	maxHeader = 128
	blockSize = 32 << 10
	// stampLayout has a fixed width, so that lines align and sort.
	stampLayout = "2006-01-02T15:04:05.000000000Z07:00 "
)

var errFormat = errors.New("not in the CRI log format")

// header is what precedes a record's output.
type header struct {
	time    time.Time
	stream  runtimeapi.LogStreamType
	partial bool // the line goes on in a later record
}

// parseHeader reads the header that record starts with. Its size is 0 if there
// is no whole, valid one.
func parseHeader(record []byte) (h header, size int) {
	record = record[:min(len(record), maxHeader)]
	record, _, _ = bytes.Cut(record, []byte("\n"))
	stamp, rest, _ := bytes.Cut(record, []byte(" "))
	stream, rest, _ := bytes.Cut(rest, []byte(" "))
	tags, rest, whole := bytes.Cut(rest, []byte(" "))
	if !whole || h.time.UnmarshalText(stamp) != nil {
		return header{}, 0
	}
	switch runtimeapi.LogStreamType(stream) {
	case runtimeapi.Stdout:
		h.stream = runtimeapi.Stdout
	case runtimeapi.Stderr:
		h.stream = runtimeapi.Stderr
	default:
		return header{}, 0
	}
	tag, _, _ := bytes.Cut(tags, []byte(runtimeapi.LogTagDelimiter))
	h.partial = string(tag) == string(runtimeapi.LogTagPartial)
	return h, len(record) - len(rest)
}

// filter chooses records and how they are shown. The zero value shows all, bare.
type filter struct {
	since      time.Time
	stream     runtimeapi.LogStreamType
	timestamps bool
}

// A decoder turns the bytes of a log's files, cut anywhere, into the container's output.
type decoder struct {
	filter
	out *bufio.Writer // keeps its first error, so only Flush needs checking

	pending  []byte // the start of a header
	inRecord bool   // past a header, and before its record's end
	shown    bool   // of that record
	partial  bool   // of that record
	inLine   bool   // the output so far ends within a line

	sawValid, sawDamaged bool
}

func newDecoder(w io.Writer, f filter) *decoder {
	return &decoder{filter: f, out: bufio.NewWriterSize(w, blockSize)}
}

// Write passes on all the output in p before it returns.
func (d *decoder) Write(p []byte) (int, error) {
	for piece := range bytes.Lines(p) {
		piece, ended := bytes.CutSuffix(piece, []byte("\n"))
		if !d.inRecord {
			piece = d.startRecord(piece, ended)
		}
		if d.inRecord && d.shown {
			_, _ = d.out.Write(piece)
			if ended && !d.partial {
				_ = d.out.WriteByte('\n')
				d.inLine = false
			}
		}
		if ended {
			d.endRecord()
		}
	}
	return len(p), d.out.Flush()
}

// startRecord takes in a header, or part of one, and returns what follows it.
func (d *decoder) startRecord(piece []byte, ended bool) []byte {
	before := len(d.pending)
	d.pending = append(d.pending, piece[:min(len(piece), maxHeader-before)]...)
	h, size := parseHeader(d.pending)
	if size == 0 {
		if ended || len(d.pending) == maxHeader {
			d.inRecord, d.shown, d.sawDamaged = true, false, true
		}
		return nil
	}
	d.inRecord, d.partial, d.sawValid = true, h.partial, true
	d.shown = !h.time.Before(d.since) && (d.stream == "" || d.stream == h.stream)
	if d.shown {
		if d.timestamps && !d.inLine {
			_, _ = d.out.Write(h.time.AppendFormat(d.out.AvailableBuffer(), stampLayout))
		}
		d.inLine = true
	}
	return piece[size-before:]
}

func (d *decoder) endRecord() {
	d.inRecord, d.pending = false, d.pending[:0]
}

// endFile prepares for the start of another file. A line goes on there, unless this file
// has ended within a record.
func (d *decoder) endFile() error {
	d.sawDamaged = false // One bad file says nothing of the next one's format.
	if d.inRecord || len(d.pending) > 0 {
		return d.breakOff()
	}
	return nil
}

// breakOff ends a line whose rest is lost, so that the next does not run into it.
func (d *decoder) breakOff() error {
	d.endRecord()
	d.sawDamaged = false
	if d.inLine {
		_ = d.out.WriteByte('\n')
		d.inLine = false
	}
	return d.out.Flush()
}

// checkFormat tells a file in another format from one that has nothing to show.
func (d *decoder) checkFormat() error {
	if d.sawDamaged && !d.sawValid {
		return errFormat
	}
	return nil
}
