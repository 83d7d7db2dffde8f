package statefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
)

// Overwrite saves the state within the file that exists. It is the last resort on
// a full disk, where [File.Save] finds no room for a second copy. The end of the
// process can't damage the file, but a power cut can.
func (f File[T]) Overwrite(state T) (err error) {
	data, err := json.Marshal(envelope[T]{f.Version, state})
	if err != nil {
		return err
	}
	file, err := os.OpenFile(f.Path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	info, err := file.Stat()
	if err != nil {
		return err
	}

	// JSON allows spaces at its end. So the file grows by spaces first, and the old
	// content is still whole if there turns out to be no room.
	growth := len(data) - int(info.Size())
	if growth > 0 {
		if _, err := file.WriteAt(spaces(growth), info.Size()); err != nil {
			return err
		}
	} else {
		data = append(data, spaces(-growth)...)
	}
	if _, err := file.WriteAt(data, 0); err != nil {
		return err
	}
	return file.Sync()
}

func spaces(count int) []byte { return bytes.Repeat([]byte{' '}, count) }
