package logs

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"
)

const (
	// maxOpenAttempts is generous, since a log is rotated at most once a second.
	maxOpenAttempts = 100
	// settleTime is how long a runtime may go on writing a file after it has begun the next.
	settleTime = 100 * time.Millisecond
	// headSize takes in a file's first header, whose time tells it from every other file.
	headSize = 2 * maxHeader
)

// errRotating means that a log's files changed while they were being opened.
var errRotating = errors.New("its files keep changing")

// A logFile is one of a log's files. While it is open, it stays readable however it is
// renamed, compressed or removed.
type logFile struct {
	*os.File
	info       fs.FileInfo // as of the last look
	compressed bool
	// previous is the stamp in the name of the file before this one, or "".
	previous string
}

// logFiles are consecutive files of one log, oldest first.
type logFiles []*logFile

// openLog opens the files of the log at path, as they were at one moment. It leaves out
// those with a stamp up to after. The last is the one that the runtime may still write.
func openLog(path, after string) (logFiles, error) {
	for range maxOpenAttempts {
		files, err := tryOpenLog(path, after)
		if err == nil {
			return files.withoutUnusedEnd(), nil
		}
		files.close()
		if !errors.Is(err, errRotating) {
			return nil, err
		}
	}
	return nil, fmt.Errorf("%s: %w", path, errRotating)
}

// tryOpenLog returns what it has opened even if it fails.
func tryOpenLog(path, after string) (logFiles, error) {
	stamps, err := rotatedStamps(path, after)
	if err != nil {
		return nil, err
	}
	var files logFiles
	previous := after
	for _, stamp := range stamps {
		file, err := openRotated(path+"."+stamp, previous)
		if errors.Is(err, fs.ErrNotExist) {
			return files, errRotating
		}
		if err != nil {
			return files, err
		}
		files = append(files, file)
		previous = stamp
	}

	// In the middle of a rotation, there is no file at path.
	live, liveErr := openFile(path, previous)
	if liveErr == nil {
		files = append(files, live)
	} else if !errors.Is(liveErr, fs.ErrNotExist) {
		return files, liveErr
	}

	stampsNow, err := rotatedStamps(path, after)
	if err != nil {
		return files, err
	}
	if !slices.Equal(stamps, stampsNow) {
		return files, errRotating
	}
	if len(files) == 0 {
		return nil, liveErr
	}
	return files, nil
}

// openRotated prefers the plain file, which is removed only once its archive is whole.
func openRotated(path, previous string) (*logFile, error) {
	file, err := openFile(path, previous)
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	if file, err = openFile(path+gzipSuffix, previous); err != nil {
		return nil, err
	}
	file.compressed = true
	return file, nil
}

func openFile(path, previous string) (*logFile, error) {
	opened, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	file := &logFile{File: opened, previous: previous}
	if err := file.refresh(); err != nil {
		opened.Close()
		return nil, err
	}
	return file, nil
}

// withoutUnusedEnd drops a last file that the runtime has not moved on to. It makes the
// next file before it has done with the one before, and a rotation that fails is undone.
func (files logFiles) withoutUnusedEnd() logFiles {
	if len(files) < 2 {
		return files
	}
	before, last := files[len(files)-2], files[len(files)-1]
	if before.compressed {
		return files
	}
	if last.info.Size() > 0 && !os.SameFile(before.info, last.info) {
		return files
	}
	last.Close()
	return files[:len(files)-1]
}

// settle finds the final size of each file but the last.
func (files logFiles) settle() error {
	for _, file := range files[:len(files)-1] {
		if err := file.settle(); err != nil {
			return err
		}
	}
	return nil
}

func (files logFiles) close() {
	for _, file := range files {
		file.Close()
	}
}

// firstSince returns the index of the first file that can have records from t on.
func (files logFiles) firstSince(t time.Time) int {
	if t.IsZero() {
		return 0
	}
	// The two streams are stamped apart, so their records are only nearly in order.
	t = t.Add(-time.Second)
	for i, file := range slices.Backward(files) {
		if first, size := parseHeader(file.head()); size > 0 && first.time.Before(t) {
			return i
		}
	}
	return 0
}

func (f *logFile) refresh() error {
	info, err := f.Stat()
	if err == nil {
		f.info = info
	}
	return err
}

// settle finds the final size of a file that has a successor.
func (f *logFile) settle() error {
	if f.compressed {
		return nil
	}
	if err := f.refresh(); err != nil {
		return err
	}
	if time.Since(f.info.ModTime()).Abs() >= settleTime {
		return nil
	}
	time.Sleep(settleTime)
	return f.refresh()
}

// records returns the file's content from an offset in it, uncompressed. The errors of an
// archive wrap errDamaged.
func (f *logFile) records(offset int64) io.Reader {
	if !f.compressed {
		return io.NewSectionReader(f, offset, max(f.info.Size()-offset, 0))
	}
	unzipped, err := gzip.NewReader(io.NewSectionReader(f, 0, f.info.Size()))
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err == nil {
		_, err = io.CopyN(io.Discard, unzipped, offset)
	}
	return &archiveReader{unzipped, err}
}

// head returns as much of the file's start as can be read.
func (f *logFile) head() []byte {
	head, _ := io.ReadAll(io.LimitReader(f.records(0), headSize))
	return head
}

// isCopyOf reports whether f is the original under another name, or its archive.
func (f *logFile) isCopyOf(original *logFile) bool {
	if os.SameFile(f.info, original.info) {
		return true
	}
	// A damaged archive may have less than a whole head.
	return f.compressed && bytes.HasPrefix(original.head(), f.head())
}

var errDamaged = errors.New("the archive is damaged")

// archiveReader tells an archive's errors from those of whatever it is copied to.
type archiveReader struct {
	unzipped *gzip.Reader
	err      error
}

func (r *archiveReader) Read(p []byte) (n int, err error) {
	if r.err == nil {
		n, r.err = r.unzipped.Read(p)
	}
	if r.err == nil || errors.Is(r.err, io.EOF) {
		return n, r.err
	}
	return n, fmt.Errorf("%w: %w", errDamaged, r.err)
}
