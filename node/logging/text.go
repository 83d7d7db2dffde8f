package logging

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2/textlogger"
)

func newTextLogger(out streams, vmodule string) (_ logr.Logger, setLevel func(int), _ error) {
	config := textlogger.NewConfig(textlogger.Output(textWriter{out}))
	setLevel = func(level int) { _ = config.Verbosity().Set(strconv.Itoa(level)) } // It takes any int32.
	return textlogger.NewLogger(config), setLevel, config.VModule().Set(vmodule)
}

// textWriter is given whole entries by klog, and passes each to its stream as one line.
type textWriter struct{ out streams }

func (w textWriter) Write(entry []byte) (int, error) {
	stream := w.out.errors
	if entry[0] == 'I' { // klog's letter for the severity
		stream = w.out.info
	}
	_, err := stream.Write(oneLine(entry))
	return len(entry), err
}

// blockValue is how klog writes a value that has a line break: unquoted, each line after
// a tab. Such a value could pass for an entry, or steer a terminal.
var blockValue = regexp.MustCompile(`=<\n(?:\t.*\n)* >`)

// oneLine quotes the values that klog has spread over several lines.
func oneLine(entry []byte) []byte {
	if bytes.Count(entry, []byte("\n")) <= 1 {
		return entry
	}
	return blockValue.ReplaceAllFunc(entry, func(block []byte) []byte {
		indented := strings.TrimSuffix(strings.TrimPrefix(string(block), "=<\n\t"), "\n >")
		return strconv.AppendQuote([]byte("="), strings.ReplaceAll(indented, "\n\t", "\n"))
	})
}
