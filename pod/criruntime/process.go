package criruntime

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/nodekit/nodekit"
)

var (
	errNUL     = errors.New("has a NUL byte, which a process can't be given")
	errNotUTF8 = errors.New("is not valid UTF-8, which the container runtime can't pass on unchanged")
)

// checkProcess returns an error unless the variables and the command line would
// reach the process byte for byte. Errors hold no value, since any may be a secret.
//
// CRI carries a variable as bytes, but runtimes then write it to the OCI
// configuration, which is JSON. There each invalid byte silently becomes U+FFFD.
func checkProcess(options *nodekit.ContainerOptions) error {
	// Variables come first, so that one which spoils an argument is the one named.
	for _, variable := range options.Env {
		if err := checkText(variable.Name); err != nil {
			return fmt.Errorf("env %q: the name %w", variable.Name, err)
		}
		if err := checkText(variable.Value); err != nil {
			return fmt.Errorf("env %q: the value %w", variable.Name, err)
		}
	}
	if err := checkWords("command", options.Command); err != nil {
		return err
	}
	return checkWords("args", options.Args)
}

func checkWords(field string, words []string) error {
	for i, word := range words {
		if err := checkText(word); err != nil {
			return fmt.Errorf("%s[%d] %w", field, i, err)
		}
	}
	return nil
}

func checkText(text string) error {
	switch {
	case strings.Contains(text, "\x00"):
		return errNUL
	case !utf8.ValidString(text):
		return errNotUTF8
	default:
		return nil
	}
}
