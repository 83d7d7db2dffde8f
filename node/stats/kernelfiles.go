package stats

import (
	"cmp"
	"errors"
	"io/fs"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// kernelFiles reads the small files of one directory of /proc or /sys. A scrape reads
// thousands, so it finds the directory once, and makes only the system calls that it must.
//
// Kernels differ in the files that they have. One that is absent reads as empty or unknown.
type kernelFiles struct {
	dir string
	fd  int // negative if the directory could not be opened
	// absent is the error of the first file that was absent, and err the first other error.
	absent, err error
}

func openKernelFiles(dir string) *kernelFiles {
	f := &kernelFiles{dir: dir}
	var err error
	if f.fd, err = unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		f.fd = -1
		f.note("open", "", err)
	}
	return f
}

func (f *kernelFiles) close() {
	if f.fd >= 0 {
		unix.Close(f.fd)
	}
}

// incomplete returns an error unless every file so far was there and could be read.
func (f *kernelFiles) incomplete() error { return cmp.Or(f.err, f.absent) }

func (f *kernelFiles) note(op, name string, err error) {
	first := &f.err
	// With psi=0, the files on pressure are there and can't be read.
	if isGone(err) || errors.Is(err, errors.ErrUnsupported) {
		first = &f.absent
	}
	if *first == nil {
		*first = &fs.PathError{Op: op, Path: f.dir + "/" + name, Err: err}
	}
}

func (f *kernelFiles) read(name string) (text string, ok bool) {
	if f.fd < 0 {
		return "", false
	}
	fd, err := unix.Openat(f.fd, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		f.note("open", name, err)
		return "", false
	}
	defer unix.Close(fd)
	var buffer [4096]byte
	var content strings.Builder
	for {
		n, err := unix.Read(fd, buffer[:])
		if err != nil {
			f.note("read", name, err)
			return "", false
		}
		content.Write(buffer[:n])
		// The kernel fills a page with as many lines as fit, so only the last read is this short.
		if n < len(buffer)/2 {
			return strings.TrimSpace(content.String()), true
		}
	}
}

func (f *kernelFiles) text(name string) string {
	text, _ := f.read(name)
	return text
}

func (f *kernelFiles) number(name string) figure {
	word, ok := f.read(name)
	if !ok {
		return figure{}
	}
	return f.parse(name, word)
}

// parse takes a word of the named file.
func (f *kernelFiles) parse(name, word string) figure {
	if word == "max" || word == "-1" {
		return known(noLimit)
	}
	n, err := strconv.ParseUint(word, 10, 64)
	if err != nil {
		f.note("parse", name, err)
		return figure{}
	}
	return known(n)
}

// A table is lines of a key and a number. It may have others, which a newer kernel has added.
type table string

func (f *kernelFiles) table(name string) table { return table("\n" + f.text(name)) }

func (t table) get(key string) figure {
	_, rest, _ := strings.Cut(string(t), "\n"+key+" ")
	word, _, _ := strings.Cut(rest, "\n")
	return parseFigure(word)
}

// parseFigure is unknown for anything but a number.
func parseFigure(word string) figure {
	if word == "" {
		return figure{}
	}
	n, err := strconv.ParseUint(word, 10, 64)
	if err != nil {
		return figure{}
	}
	return known(n)
}
