package env

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// maxEnvFile bounds what a container can make the agent read.
const maxEnvFile = 1 << 20

// volumeFile names a file in one of a pod's volumes.
type volumeFile struct{ volume, path string }

func (r *resolver) defineFromFile(name string, ref *v1.FileKeySelector) error {
	if r.OpenFile == nil {
		return errors.New("valueFrom.fileKeyRef is not supported")
	}
	optional := ptr.Deref(ref.Optional, false)
	content, err := r.fileContent(volumeFile{ref.VolumeName, ref.Path})
	if optional && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var value string
	var found bool
	if err == nil {
		value, found, err = lookUp(content, ref.Key)
	}
	switch {
	case err != nil:
		return fmt.Errorf("couldn't parse env file %q of volume %q: %w", ref.Path, ref.VolumeName, err)
	case found:
		return r.define(name, variable{value: value})
	case optional:
		return nil
	default:
		return fmt.Errorf("environment variable key %q not found in file %q of volume %q", ref.Key, ref.Path, ref.VolumeName)
	}
}

// fileContent reads each file once, so that all variables see one version of it.
func (r *resolver) fileContent(from volumeFile) (string, error) {
	if content, ok := r.files[from]; ok {
		return content, nil
	}
	file, err := r.OpenFile(from.volume, from.path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxEnvFile+1))
	if err != nil {
		return "", err
	}
	if len(content) > maxEnvFile {
		return "", errors.New("it is larger than 1 MiB")
	}
	if err := r.count(len(content)); err != nil {
		return "", err
	}
	r.files[from] = strings.ReplaceAll(strings.TrimPrefix(string(content), "\ufeff"), "\r\n", "\n")
	return r.files[from], nil
}

// lookUp returns the first value of a key. Errors give a line's number and never its text,
// which may be a secret.
func lookUp(content, key string) (value string, found bool, err error) {
	for rest := content; rest != ""; {
		entry := strings.TrimLeft(rest, " \t\n")
		if entry == "" || entry[0] == '#' {
			_, rest, _ = strings.Cut(entry, "\n")
			continue
		}
		var name string
		if name, value, rest, err = cutEntry(entry); err != nil {
			line := 1 + strings.Count(content[:len(content)-len(entry)], "\n")
			return "", false, fmt.Errorf("line %d: %w", line, err)
		}
		if name == key {
			return value, true, nil
		}
	}
	return "", false, nil
}

// cutEntry parses KEY='value', which may span lines, or else KEY=value up to the end of the line.
func cutEntry(text string) (name, value, rest string, err error) {
	line, rest, _ := strings.Cut(text, "\n")
	name, value, ok := strings.Cut(line, "=")
	switch {
	case !ok || name == "":
		return "", "", "", errors.New("expected KEY='value'")
	case strings.TrimRight(name, " \t") != name:
		return "", "", "", errors.New("whitespace before '=' is not allowed")
	case !strings.HasPrefix(value, "'"):
		return name, strings.TrimSpace(value), rest, nil
	}

	value, rest, ok = strings.Cut(text[len(name)+len("='"):], "'")
	if !ok {
		return "", "", "", errors.New("the quote is not closed")
	}
	trailer, rest, _ := strings.Cut(rest, "\n")
	if trailer = strings.TrimSpace(trailer); trailer != "" && trailer[0] != '#' {
		return "", "", "", errors.New("only a comment may follow the closing quote")
	}
	return name, value, rest, nil
}
