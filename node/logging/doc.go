// Package logging writes an agent's log as the kubelet's logging settings say: in klog's
// text format or as JSON, with a verbosity that may change while the agent runs.
//
//	log, err := logging.New(kubeletConfig.Logging, logging.Options{})
//	log.CaptureProcess() // client-go's messages too
//	ctx = logr.NewContext(ctx, log.Logger())
//
// Package node/server takes a [Log] for PUT /debug/flags/v and for the health check "log".
//
// # Formats
//
// Every entry is one line, whatever its values hold. Where klog would spread a value over
// several lines, the text format quotes it.
//
// JSON has the kubelet's keys:
//
//	ts       milliseconds since the Unix epoch, with a fraction
//	caller   directory, file and line
//	msg      the message
//	v        its verbosity; an error has none
//	err      the error, if there is one
//	logger   the logger's name, if it has one
//
// Nothing is buffered, so flushFrequency and infoBufferSize have no effect.
package logging
