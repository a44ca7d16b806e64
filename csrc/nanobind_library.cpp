// Included from here so that setup.py lists no source outside the project.
#include <nb_combined.cpp>
