package logs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/go-logr/logr"
)

// A cursor is a place in a container's log. It copies what follows to a decoder.
type cursor struct {
	path string
	// files are those still to be read. The place is in the first, and there is always one.
	files logFiles
	// offset counts uncompressed bytes.
	offset  int64
	decoder *decoder
	block   []byte
}

// openCursor starts at the beginning of the log at path.
func openCursor(path string, d *decoder) (*cursor, error) {
	files, err := openLog(path, "")
	if err != nil {
		return nil, err
	}
	if err := files.settle(); err != nil {
		files.close()
		return nil, err
	}
	c := &cursor{path: path, files: files, decoder: d, block: make([]byte, blockSize)}
	c.skipFiles(files.firstSince(d.since))
	return c, nil
}

func (c *cursor) close() { c.files.close() }

func (c *cursor) skipFiles(n int) {
	c.files[:n].close()
	c.files = c.files[n:]
	c.offset = 0
}

// seekTail moves to the start of the last lines.
func (c *cursor) seekTail(ctx context.Context, lines int64) error {
	index, offset, err := findTail(ctx, c.files, lines)
	if err != nil {
		return err
	}
	c.skipFiles(index)
	c.offset = offset
	// The tail may start within a record that is being written, which says
	// nothing of the format. What it skipped was valid.
	c.decoder.sawValid = offset > 0
	return nil
}

// copyKnown copies the files up to the sizes that they had at the last look.
func (c *cursor) copyKnown(ctx context.Context) error {
	for {
		if err := c.copyFile(ctx); err != nil {
			return err
		}
		if len(c.files) == 1 {
			return c.decoder.checkFormat()
		}
		if err := c.decoder.endFile(); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		c.skipFiles(1)
	}
}

func (c *cursor) copyFile(ctx context.Context) error {
	file := c.files[0]
	n, err := io.CopyBuffer(c.decoder, file.records(c.offset), c.block)
	c.offset += n
	if !errors.Is(err, errDamaged) {
		return err
	}
	logr.FromContextOrDiscard(ctx).V(1).Info("Skipping the rest of a log's file", "path", file.Name(), "err", err)
	return c.decoder.breakOff()
}

// catchUp copies all that has been written, in whichever files it is by now.
func (c *cursor) catchUp(ctx context.Context) error {
	if err := c.copyKnown(ctx); err != nil {
		return err
	}
	current := c.files[0]
	later, err := c.openLater(current)
	if err != nil {
		return err
	}
	c.files = append(c.files, later...)
	if err := errors.Join(current.refresh(), c.files.settle()); err != nil {
		return err
	}
	if !current.compressed && current.info.Size() < c.offset { // truncated, as by logrotate
		c.offset = 0
		if err := c.decoder.endFile(); err != nil {
			return err
		}
	}
	return c.copyKnown(ctx)
}

// openLater opens the files that the runtime has moved on to since current.
func (c *cursor) openLater(current *logFile) (logFiles, error) {
	if live, err := os.Stat(c.path); err == nil && os.SameFile(live, current.info) {
		return nil, nil
	}
	files, err := openLog(c.path, current.previous)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// The first is current again, unless that has been removed.
	if err := current.refresh(); err != nil {
		files.close()
		return nil, err
	}
	if files[0].isCopyOf(current) {
		files[0].Close()
		return files[1:], nil
	}
	return files, nil
}
